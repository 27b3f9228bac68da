"""The endpoints of the conversation dialects. Those that only count tokens are not translated."""

from collections.abc import Mapping
from types import MappingProxyType

from gateway.dialects import CONVERSATION_DIALECTS, MESSAGES, RESPONSES, ConversationDialect
from gateway.endpoints.base import Endpoint, JsonBody


def _main_endpoint(dialect: ConversationDialect) -> Endpoint:
    return Endpoint(
        path=dialect.path,
        dialect=dialect,
        body=JsonBody(dialect.estimator),
        meter=dialect.prepare,
        translates=True,
    )


MAIN_ENDPOINTS: Mapping[str, Endpoint] = MappingProxyType(
    {name: _main_endpoint(dialect) for name, dialect in CONVERSATION_DIALECTS.items()}
)
"""By the dialect's name. A dialect gets its endpoint by being in the registry of dialects."""

RESPONSES_COMPACT = Endpoint(
    path="/responses/compact",
    dialect=RESPONSES,
    body=JsonBody(RESPONSES.estimator),
    meter=RESPONSES.prepare,
    translates=True,
)
RESPONSES_INPUT_TOKENS = Endpoint(
    path="/responses/input_tokens", dialect=RESPONSES, body=JsonBody(RESPONSES.estimator), meter=None
)
MESSAGES_COUNT_TOKENS = Endpoint(
    path="/messages/count_tokens", dialect=MESSAGES, body=JsonBody(MESSAGES.estimator), meter=None
)
