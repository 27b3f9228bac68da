"""The built-in layers, one concern each.

From the outside in, their usual order is `Metrics`, `Cache`, `RateLimit`, `Budget`, `Retry` and `Timeout`.
"""

from middleware.layers.budget import Budget
from middleware.layers.cache import Cache
from middleware.layers.metrics import Metrics
from middleware.layers.rate_limit import RateLimit
from middleware.layers.retry import Retry
from middleware.layers.timeout import Timeout
from middleware.layers.tracing import Tracing

__all__ = ["Budget", "Cache", "Metrics", "RateLimit", "Retry", "Timeout", "Tracing"]
