"""`Translation`: one call from a client of one dialect to a provider of another, and its reply.

It only joins the two dialects' readers and writers, and knows no dialect itself.
"""

import secrets

from gateway.dialects.common.dialect import CallParams
from gateway.dialects.common.json_values import SHAPE_ERRORS, Json, decode, encode, without_nulls
from gateway.dialects.common.losses import Losses
from gateway.dialects.common.prompt import Prompt
from gateway.dialects.common.reply import MAX_STREAM, Misshapen, ModelReply, TooLarge
from gateway.dialects.common.request_writer import RequestWriter, TranslationTarget
from gateway.dialects.registry import CONVERSATION_DIALECTS
from gateway.dialects.translation.history import regrouped
from gateway.dialects.translation.losses import MAX_QUOTED_NAME, TranslationLosses, Untranslatable
from middleware import Request, Usage
from middleware.messages import Message
from middleware.request import EMPTY_REQUEST

MAX_TEXT = 64 * 2**20


class Translation:
    """Making one translates the request `body` from `dialect`, or raises `Untranslatable`.

    Give it the provider's reply with `read_event` or `read_whole`, then call `finish`, and then `ending`
    if the client `streams`, or else `whole`. They raise `Unreadable`.
    """

    def __init__(self, body: bytes, params: CallParams, dialect: str, target: TranslationTarget) -> None:
        client = CONVERSATION_DIALECTS[dialect]
        provider = CONVERSATION_DIALECTS[target.dialect]
        losses = TranslationLosses(target)
        try:
            asked = decode(body)
            prompt = client.request_reader(losses, destination=provider.request_writer).read(asked)
            _fit_to_target(prompt, params, target, losses)
            writer = provider.request_writer(prompt, target, losses)
            fields = _request_fields(writer, target, losses, params.stream)
            self._request = Request(encode(fields))
        except SHAPE_ERRORS as error:
            raise Untranslatable(
                f"The request can't be translated from {dialect}: {_fault(error)}."
            ) from None
        prompt.tools.keep_only(())  # A stream may stay open for long, and needs only the tools' names.

        self.provider_dialect = provider
        self.streams = params.stream
        self.tier = str(fields.get("service_tier", ""))
        self.dropped = losses.dropped
        self._received = 0
        self._reply = ModelReply(params.model, max_size=MAX_TEXT)
        self._reader = provider.reply_reader(self._reply)
        self._writer = client.reply_writer(
            self._reply,
            reply_id=secrets.token_hex(12),
            streams=params.stream,
            asked=asked,
            tools=prompt.tools,
        )

    def take_request(self) -> Request:
        """Returns the translated request, once: it is not kept while the reply comes."""
        request = self._request
        self._request = EMPTY_REQUEST
        return request

    def read_event(self, data: bytes, usage: Usage | None) -> list[bytes]:
        """Takes the data of one event and the usage so far, and returns the client's events that are due."""
        self._received += len(data)
        if self._received > MAX_STREAM:
            raise TooLarge(MAX_STREAM)
        self._reader.read_event(data)
        self._reader.raise_if_failed()
        return self._flush(usage, last=False)

    def read_whole(self, body: bytes) -> None:
        self._reader.read_whole(body)

    def finish(self, usage: Usage) -> list[bytes]:
        """Returns the remaining events, but for those that tell the client that the reply is whole."""
        self._reader.finish()
        return self._flush(usage, last=True)

    def ending(self) -> list[bytes]:
        return self._writer.ending()

    def whole(self) -> bytes:
        return encode(self._writer.whole())

    def _flush(self, usage: Usage | None, last: bool) -> list[bytes]:
        if usage is not None:
            self._reply.usage = usage
        try:
            return self._writer.flush(last)
        except SHAPE_ERRORS:
            raise Misshapen from None


def _fit_to_target(prompt: Prompt, params: CallParams, target: TranslationTarget, losses: Losses) -> None:
    """Makes the changes and the checks that every target needs."""
    prompt.history = regrouped(prompt.history)
    prompt.max_tokens = params.output_cap
    if params.output_cap is not None and target.ceiling_is_known:
        prompt.max_tokens = min(params.output_cap, target.output_ceiling)
    last = prompt.history[-1] if prompt.history else None
    if prompt.allows_prefill and isinstance(last, Message) and last.role == "assistant":
        losses.refuse("prefill", "a last message of the assistant's as a ")
    if prompt.tool_choice == "required" and not prompt.tools.functions:
        losses.refuse("tool_choice", "with no tool left, ")


def _request_fields(writer: RequestWriter, target: TranslationTarget, losses: Losses, stream: bool) -> Json:
    fields = {"model": target.model} | without_nulls(writer.write())
    for name in target.drop:
        if name != "model" and name in fields:
            del fields[name]
            losses.drop(name)
    if stream:
        fields["stream"] = True
        fields.update(writer.stream_fields)
    return fields


def _fault(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"`{str(error.args[0])[:MAX_QUOTED_NAME]}` is missing or unknown"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return "a field has the wrong type or size"
