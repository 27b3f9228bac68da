"""The paths on which the gateway takes model calls. A new one needs a line in `ENDPOINTS`. No I/O here."""

from collections.abc import Mapping
from types import MappingProxyType

from gateway.dialects import Dialect
from gateway.endpoints import conversations, embeddings
from gateway.endpoints.base import Endpoint

ENDPOINTS: tuple[Endpoint, ...] = (
    *conversations.MAIN_ENDPOINTS.values(),
    conversations.RESPONSES_COMPACT,
    conversations.RESPONSES_INPUT_TOKENS,
    conversations.MESSAGES_COUNT_TOKENS,
    embeddings.ENDPOINT,
)

DIALECTS: Mapping[str, Dialect] = MappingProxyType(
    {endpoint.dialect.name: endpoint.dialect for endpoint in ENDPOINTS}
)
"""All that a provider can list in `dialects`, by name."""
