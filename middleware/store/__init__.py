"""Where limits are counted and spend is kept."""

from middleware.store.embedded import EmbeddedStore
from middleware.store.sqlite import StoreError

__all__ = ["EmbeddedStore", "StoreError"]
