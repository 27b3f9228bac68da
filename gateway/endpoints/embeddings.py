"""OpenAI's embeddings. They are no conversation, so they are never translated or streamed."""

from typing import Any

from gateway.dialects.common.openai.plain import PlainDialect, meter_input_tokens
from gateway.dialects.common.text_locator import KnownFieldsLocator
from gateway.endpoints.base import Endpoint, JsonBody
from middleware.guardrails.text_locator import Texts


class _TextLocator(KnownFieldsLocator):
    def reply(self, texts: Texts, body: Any) -> None:
        """A reply of vectors has no text."""


class _Embeddings(PlainDialect):
    name = "embeddings"
    text_locator = _TextLocator()


_DIALECT = _Embeddings()
ENDPOINT = Endpoint(
    path="/embeddings", dialect=_DIALECT, body=JsonBody(_DIALECT.estimator), meter=meter_input_tokens
)
