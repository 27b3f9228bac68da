from typing import Any

import msgspec

from gateway.dialects.base import Terms
from gateway.dialects.estimate import PLAIN_TEXT
from gateway.dialects.openai import Counts, OpenAIDialect
from gateway.dialects.reading import Kind, Malformed, Reading, decode
from middleware import Request, Usage


class _Reply(msgspec.Struct, gc=False):
    usage: Counts | None = None
    error: Any = None


_reply = msgspec.json.Decoder(_Reply)


class EmbeddingsReading(Reading):
    def event(self, name: bytes, data: bytes) -> Kind:
        raise Malformed

    def whole(self, body: bytes) -> None:
        reply = decode(_reply, body)
        if reply.usage and (tokens := reply.usage.prompt_tokens or reply.usage.total_tokens):
            self.usage, self.final = Usage(tokens), True
        elif reply.error:
            self._failed(reply.error)


class Embeddings(OpenAIDialect):
    name = "embeddings"
    path = "/embeddings"
    estimator = PLAIN_TEXT

    def terms(self, request: Request) -> Terms:
        return Terms(super().terms(request).model, stream=False, output_cap=0)

    def prepare(self, request: Request, terms: Terms) -> tuple[Request, Reading]:
        return request, EmbeddingsReading()
