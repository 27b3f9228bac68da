from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gateway.dialects.base import CallParams
from gateway.dialects.conversation.base import Json, decode, encode
from gateway.dialects.translation import chat_request, messages_request, responses_request
from gateway.dialects.translation.chat_reply import ChatReader, ChatWriter
from gateway.dialects.translation.messages_reply import MessagesReader, MessagesWriter
from gateway.dialects.translation.prompt import Prompt, TranslationTarget, Untranslatable
from gateway.dialects.translation.reply import Blocks, Outcome, Reader, Unreadable, Writer
from gateway.dialects.translation.responses_reply import ResponsesReader, ResponsesWriter
from middleware import Request, Usage
from middleware.request import EMPTY_REQUEST

_ODD_SHAPE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class _Side(NamedTuple):
    read_request: Callable[[Json, Prompt], None]
    write_request: Callable[[Prompt], Json]
    reader: Callable[[Blocks], Reader]
    writer: Callable[[Outcome, Json, Callable[[bytes], None]], Writer]


_SIDES = {
    "chat": _Side(chat_request.read, chat_request.write, ChatReader, ChatWriter),
    "responses": _Side(responses_request.read, responses_request.write, ResponsesReader, ResponsesWriter),
    "messages": _Side(messages_request.read, messages_request.write, MessagesReader, MessagesWriter),
}


class Translation:
    """One call. Making it translates the request, or raises `Untranslatable`.

    Its methods take the provider's reply, or raise `Unreadable`. Each returns the events that are due.
    """

    def __init__(self, body: bytes, params: CallParams, dialect: str, target: TranslationTarget) -> None:
        client, provider, prompt = _SIDES[dialect], _SIDES[target.dialect], Prompt(target)
        self._outcome = Outcome(params.model)
        self._events: list[bytes] = []
        if (cap := params.output_cap) is not None:
            prompt.max_tokens = min(cap, target.output_ceiling) if target.ceiling_is_known else cap
        try:
            client.read_request(asked := decode(body), prompt)
            prompt.finish()
            self._writer = client.writer(self._outcome, asked, self._events.append)
            fields = _finished(provider.write_request(prompt), prompt, params.stream)
            self._request = Request(encode(fields))
        except _ODD_SHAPE as error:
            raise Untranslatable(
                f"The request can't be translated from {dialect}: {_fault(error)}."
            ) from None
        self.dialect, self.tier = target.dialect, str(fields.get("service_tier", ""))
        self.dropped = list(prompt.dropped)
        prompt.tools.functions.clear()  # a stream may stay open for long
        self._blocks = Blocks(self._outcome, prompt.tools, self._writer, params.stream)
        self._reader = provider.reader(self._blocks)
        self._unbegun = self.streams = params.stream

    def take_request(self) -> Request:
        request, self._request = self._request, EMPTY_REQUEST
        return request

    def event(self, data: bytes, usage: Usage | None) -> list[bytes]:
        try:
            self._reader.event(decode(data))
            return self._tell(usage)
        except _ODD_SHAPE:
            raise _misshapen() from None

    def reply(self, body: bytes) -> None:
        with _meter():
            self._reader.whole(decode(body))

    def rest(self, usage: Usage) -> list[bytes]:
        """All but the events that tell the client that the reply is whole."""
        with _meter():
            return self._tell(usage, last=True)

    def ending(self) -> list[bytes]:
        self._writer.end()
        return self._due()

    def whole(self) -> bytes:
        return encode(self._writer.whole())

    def _tell(self, usage: Usage | None, last: bool = False) -> list[bytes]:
        self._outcome.usage = usage or self._outcome.usage
        if self._unbegun:
            self._unbegun = False
            self._writer.begin()
        self._blocks.tell(last)
        return self._due()

    def _due(self) -> list[bytes]:
        events = self._events.copy()
        self._events.clear()
        return events


def _finished(fields: Json, prompt: Prompt, stream: bool) -> Json:
    for given_as, _ in prompt.hints.values():
        prompt.drop(given_as)
    for name in prompt.target.drop:
        if fields.pop(name, None) is not None:
            prompt.drop(name)
    if stream:
        fields["stream"] = True
        fields["stream_options"] = {"include_usage": True} if prompt.target.dialect == "chat" else None
    return {"model": prompt.target.model} | {
        name: value for name, value in fields.items() if value is not None
    }


def _fault(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"`{str(error.args[0])[:64]}` is missing or unknown"
    return (
        "it is nested too deeply"
        if isinstance(error, RecursionError)
        else "a field has the wrong type or size"
    )


@contextmanager
def _meter() -> Iterator[None]:
    try:
        yield
    except _ODD_SHAPE:
        raise _misshapen() from None


def _misshapen() -> Unreadable:
    return Unreadable("sent a reply that doesn't have its dialect's shape")
