"""Where limits are counted, spend is kept and replies are cached.

There are four interfaces: `base` for the ledger, `sessions`, `oversight` and `cache`. `sqlite` implements
them for one process, and `redis` for many. `transfer` is the file in which a ledger moves between stores.
"""

from middleware.store.base import StoreError
from middleware.store.cache import MemoryCache
from middleware.store.redis.cache import RedisCache
from middleware.store.redis.store import RedisStore
from middleware.store.sqlite.store import EmbeddedStore

__all__ = ["EmbeddedStore", "MemoryCache", "RedisCache", "RedisStore", "StoreError"]
