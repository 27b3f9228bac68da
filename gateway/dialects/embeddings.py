from typing import Any

import msgspec

from gateway.dialects.base import CallParams
from gateway.dialects.estimate import PLAIN_TEXT
from gateway.dialects.meter import Kind, Malformed, UsageMeter, decode
from gateway.dialects.openai import Counts, OpenAIDialect
from middleware import Request, Usage


class _Reply(msgspec.Struct, gc=False):
    usage: Counts | None = None
    error: Any = None


_reply = msgspec.json.Decoder(_Reply)


class EmbeddingsMeter(UsageMeter):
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

    def params(self, request: Request) -> CallParams:
        return CallParams(super().params(request).model, stream=False, output_cap=0)

    def prepare(self, request: Request, params: CallParams) -> tuple[Request, UsageMeter]:
        return request, EmbeddingsMeter()
