"""The registry of conversation dialects, and what follows from it. A new one needs a line here."""

from collections.abc import Callable, Container, Iterable, Mapping
from types import MappingProxyType

from gateway.dialects.chat.dialect import Chat
from gateway.dialects.common.conversation import ConversationDialect
from gateway.dialects.common.dialect import Dialect
from gateway.dialects.messages.dialect import Messages
from gateway.dialects.responses.dialect import Responses


def _by_name(*dialects: ConversationDialect) -> Mapping[str, ConversationDialect]:
    return MappingProxyType({dialect.name: dialect for dialect in dialects})


CONVERSATION_DIALECTS = _by_name(
    Chat(),
    Responses(),
    Messages(),
)
"""These can be translated into each other, and hosted agents can speak them."""

CHAT = CONVERSATION_DIALECTS["chat"]
RESPONSES = CONVERSATION_DIALECTS["responses"]
MESSAGES = CONVERSATION_DIALECTS["messages"]


def _of_any_dialect(names_of: Callable[[Dialect], Iterable[str]]) -> tuple[str, ...]:
    names: list[str] = []
    for dialect in CONVERSATION_DIALECTS.values():
        names += names_of(dialect)
    return tuple(dict.fromkeys(names))


def _error_statuses() -> Mapping[str, int]:
    statuses: dict[str, int] = {}
    for dialect in CONVERSATION_DIALECTS.values():
        statuses.update(dialect.error_statuses)
    return MappingProxyType(statuses)


# Clients and servers borrow each other's headers, fields and errors, so these hold for every dialect.
HEADER_PREFIXES = _of_any_dialect(lambda dialect: dialect.header_prefixes)
BETA_HEADERS = tuple(sorted(_of_any_dialect(lambda dialect: dialect.beta_headers)))
ACCOUNT_HEADERS = _of_any_dialect(lambda dialect: dialect.account_headers)
STORED_HISTORY_FIELDS = _of_any_dialect(lambda dialect: dialect.stored_history_fields)
MUTABLE_STATE_FIELDS = _of_any_dialect(lambda dialect: dialect.mutable_state_fields)
SYSTEM_FIELDS = tuple(
    dialect.system_field for dialect in CONVERSATION_DIALECTS.values() if dialect.system_field
)
KEY_HEADERS = _of_any_dialect(lambda dialect: [dialect.key_header] if dialect.key_header else [])
ERROR_STATUSES = _error_statuses()


def dialect_of_client(path: str, headers: Container[str]) -> Dialect:
    """Returns the dialect in which to answer a request that is no model call. The default is chat."""
    for dialect in CONVERSATION_DIALECTS.values():
        if dialect.client_path_prefix and path.startswith(dialect.client_path_prefix):
            return dialect
    for dialect in CONVERSATION_DIALECTS.values():
        if dialect.client_header and dialect.client_header in headers:
            return dialect
    return CHAT
