"""Where limits are counted, spend is kept and replies are cached."""

from middleware.store.base import StoreError
from middleware.store.cache import MemoryCache
from middleware.store.redis.cache import RedisCache
from middleware.store.redis.store import RedisStore
from middleware.store.sqlite.store import EmbeddedStore

__all__ = ["EmbeddedStore", "MemoryCache", "RedisCache", "RedisStore", "StoreError"]
