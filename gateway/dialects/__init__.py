"""The providers' wire formats: bytes in, bytes out, no I/O.

Each dialect has a folder, whose `dialect.py` names its parts. `common/` has their base classes and the
neutral conversation model, and `registry.py` lists them.
"""

from gateway.dialects.common import sse
from gateway.dialects.common.conversation import ConversationDialect
from gateway.dialects.common.dialect import CallParams, Dialect, ResourceRefs
from gateway.dialects.registry import (
    CHAT,
    CONVERSATION_DIALECTS,
    ERROR_STATUSES,
    MESSAGES,
    MUTABLE_STATE_FIELDS,
    RESPONSES,
    dialect_of_client,
)

__all__ = [
    "CHAT",
    "CONVERSATION_DIALECTS",
    "ERROR_STATUSES",
    "MESSAGES",
    "MUTABLE_STATE_FIELDS",
    "RESPONSES",
    "CallParams",
    "ConversationDialect",
    "Dialect",
    "ResourceRefs",
    "dialect_of_client",
    "sse",
]
