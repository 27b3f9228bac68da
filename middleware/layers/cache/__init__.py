"""The cache layer.

`key` says which calls are equal, `entry` is the stored format, `flight` lets equal calls in progress share
one call, and `layer` puts them together.
"""

from middleware.layers.cache.layer import Cache

__all__ = ["Cache"]
