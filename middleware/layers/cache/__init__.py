from middleware.layers.cache.layer import Cache

__all__ = ["Cache"]
