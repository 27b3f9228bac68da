"""The parts of an API in OpenAI's style that is no conversation, such as embeddings."""

from typing import Any

import msgspec

from gateway.dialects.common.bill import Step
from gateway.dialects.common.dialect import CallParams
from gateway.dialects.common.estimator import Defer, Estimator
from gateway.dialects.common.meter import Kind, Malformed, UsageMeter, decode
from gateway.dialects.common.openai.dialect import OpenAIDialect
from gateway.dialects.common.openai.usage import Counts
from gateway.dialects.common.text_locator import DialectTextLocator
from middleware import Request, Usage
from middleware.guardrails.text_locator import TextLocator, Texts, every_string

_NOT_TEXT = ("model", "file_data")


class EveryString(DialectTextLocator):
    """Takes every string for a text, but for those under the top-level fields `model` and `file_data`."""

    def request(self, texts: Texts, body: Any) -> None:
        every_string(texts, _text_fields(body), "user")

    def reply(self, texts: Texts, body: Any) -> None:
        every_string(texts, _text_fields(body), "assistant")


def _no_shape(defer: Defer) -> Any:
    return msgspec.Raw


class PlainDialect(OpenAIDialect):
    """It is never streamed, and has no output tokens. A subclass gives its `name`."""

    has_output = False
    text_locator: TextLocator = EveryString()
    estimator = Estimator("", _no_shape)  # All of the body counts as text.

    def params(self, request: Request) -> CallParams:
        return CallParams(super().params(request).model, stream=False, output_cap=0)


class _Reply(msgspec.Struct, gc=False):
    usage: Counts | None = None
    error: Any = None


_reply = msgspec.json.Decoder(_Reply)


class InputTokenMeter(UsageMeter):
    """Reads a JSON reply's `usage`, all of which is input, or else an `error` that came with a 200."""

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
            if reply.usage and reply.usage.cost is not None:
                self.bill = reply.usage.bill([Step(self.usage)])
        elif reply.error:
            self._failed(reply.error)


def meter_input_tokens(request: Request, params: CallParams) -> tuple[Request, UsageMeter]:
    """The `meter` of an endpoint that is priced by its input tokens."""
    return request, InputTokenMeter()


def _text_fields(body: Any) -> Any:
    if not isinstance(body, dict):
        return body
    return [value for name, value in body.items() if name not in _NOT_TEXT]
