"""`ConversationDialect`: a dialect that can be read into the neutral model, and written from it."""

from typing import Any

from gateway.dialects.common.affinity import opening_texts
from gateway.dialects.common.dialect import Dialect
from middleware import Request


class ConversationDialect(Dialect):
    converses = True
    history_field: str
    """The field of a request that holds the messages."""
    system_field = ""
    """The field that holds the system text, unless that is among the messages."""

    def affinity_key(self, request: Request) -> list[Any]:
        system = request.raw(self.system_field) if self.system_field else None
        return opening_texts(system, request.raw(self.history_field))
