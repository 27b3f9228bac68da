"""The providers' wire formats: bytes in, bytes out, no I/O."""

from gateway.dialects.base import Dialect
from gateway.dialects.chat import Chat
from gateway.dialects.embeddings import Embeddings
from gateway.dialects.messages import Messages
from gateway.dialects.responses import Responses

__all__ = ["CHAT", "CONVERSING", "EMBEDDINGS", "MESSAGES", "RESPONSES", "Dialect"]

CHAT: Dialect = Chat()
RESPONSES: Dialect = Responses()
MESSAGES: Dialect = Messages()
EMBEDDINGS: Dialect = Embeddings()
CONVERSING = {dialect.name: dialect for dialect in (CHAT, RESPONSES, MESSAGES)}
