"""The base for an API in OpenAI's style that is no conversation, such as embeddings."""

import msgspec

from gateway.dialects.common.dialect import CallParams
from gateway.dialects.common.estimator import Estimator
from gateway.dialects.common.openai.dialect import OpenAIDialect
from middleware.request import Request


class PlainDialect(OpenAIDialect):
    """It is never streamed, and has no output tokens. A subclass gives `name` and `text_locator`."""

    has_output = False
    estimator = Estimator("", lambda _: msgspec.Raw)  # All of the body counts as text.

    def params(self, request: Request) -> CallParams:
        return CallParams(super().params(request).model, stream=False, output_cap=0)
