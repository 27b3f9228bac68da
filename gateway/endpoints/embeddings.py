"""OpenAI's embeddings. They are no conversation, so they are never translated or streamed."""

from typing import Any

import msgspec

from gateway.dialects.common.dialect import CallParams
from gateway.dialects.common.meter import Kind, Malformed, UsageMeter, decode
from gateway.dialects.common.openai.plain import PlainDialect
from gateway.dialects.common.openai.usage import Counts
from gateway.dialects.common.text_locator import DialectTextLocator
from gateway.endpoints.base import Endpoint, JsonBody
from middleware import Request, Usage
from middleware.guardrails.text_locator import Texts


class _Reply(msgspec.Struct, gc=False):
    usage: Counts | None = None
    error: Any = None


_reply = msgspec.json.Decoder(_Reply)


class _Meter(UsageMeter):
    def event(self, name: bytes, data: bytes) -> Kind:
        raise Malformed

    def whole(self, body: bytes) -> None:
        reply = decode(_reply, body)
        tokens = None
        if reply.usage:
            tokens = reply.usage.prompt_tokens or reply.usage.total_tokens
        if tokens:
            self.usage = Usage(tokens)
            self.final = True
        elif reply.error:
            self._failed(reply.error)


class _TextLocator(DialectTextLocator):
    def reply(self, texts: Texts, body: Any) -> None:
        """A reply of vectors has no text."""


class _Embeddings(PlainDialect):
    name = "embeddings"
    text_locator = _TextLocator()


def _start_meter(request: Request, params: CallParams) -> tuple[Request, UsageMeter]:
    return request, _Meter()


_DIALECT = _Embeddings()
ENDPOINT = Endpoint(
    path="/embeddings", dialect=_DIALECT, body=JsonBody(_DIALECT.estimator), meter=_start_meter
)
