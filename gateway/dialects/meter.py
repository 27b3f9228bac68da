# ALIAS: gateway.dialects.meter -> gateway.dialects.common.meter
from gateway.dialects.common.meter import Kind, Malformed, Unmetered, UsageMeter

__all__ = ["Kind", "Malformed", "Unmetered", "UsageMeter"]
