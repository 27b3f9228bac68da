"""The base for an API in OpenAI's style that is no conversation, such as embeddings."""

from typing import Any

import msgspec

from gateway.dialects.common.dialect import CallParams
from gateway.dialects.common.estimator import Estimator
from gateway.dialects.common.openai.dialect import OpenAIDialect
from gateway.dialects.common.text_locator import DialectTextLocator, Walker
from middleware.guardrails.text_locator import TextLocator, Texts
from middleware.request import Request


class EveryText(DialectTextLocator):
    """Takes every string in any field for a text, unless it is known not to be one."""

    def request(self, texts: Texts, body: Any) -> None:
        Walker(texts).walk(body, "user")

    def reply(self, texts: Texts, body: Any) -> None:
        Walker(texts).walk(body, "assistant")


class PlainDialect(OpenAIDialect):
    """It is never streamed, and has no output tokens. A subclass gives its `name`."""

    has_output = False
    text_locator: TextLocator = EveryText()
    estimator = Estimator("", lambda _: msgspec.Raw)  # All of the body counts as text.

    def params(self, request: Request) -> CallParams:
        return CallParams(super().params(request).model, stream=False, output_cap=0)
