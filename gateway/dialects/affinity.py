# ALIAS: affinity_key(request) -> dialect.affinity_key(request)
from typing import Any

from gateway.dialects.registry import MESSAGES, RESPONSES
from middleware import Request


def affinity_key(request: Request) -> list[Any]:
    return (MESSAGES if "messages" in request else RESPONSES).affinity_key(request)
