# ALIAS: gateway.dialects.translation.reasoning_envelope -> gateway.dialects.common.reasoning_envelope
from gateway.dialects.common.reasoning_envelope import MARK as MARK
