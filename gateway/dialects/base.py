# ALIAS: gateway.dialects.base -> gateway.dialects
from gateway.dialects.common.dialect import CallParams, Dialect, ResourceRefs

__all__ = ["CallParams", "Dialect", "ResourceRefs"]
