"""Writes a turn's events to a client: all of them, or as a model's reply only its text."""

import asyncio

import msgspec

from gateway.dialects.base import Speech
from gateway.http.client_sink import ClientSink
from gateway.proxy.call import ProxiedCall
from middleware import Sink, Usage
from middleware.errors import Failure
from middleware.events import Event, Spent, StepEvent, TextEvent, TurnError, TurnResult, UsageEvent
from middleware.usage import NANO

_KEEP_ALIVE_SECONDS = 15
"""A tool can take longer than a proxy lets a stream be silent."""
_encode = msgspec.json.Encoder().encode


class _TurnSink(Sink):
    def __init__(self, client: ClientSink) -> None:
        self._client = client
        self._timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE_SECONDS, self._keep_alive)

    @property
    def started(self) -> bool:
        return self._client.started

    @property
    def blocked(self) -> bool:
        return self._client.blocked

    async def drain(self) -> None:
        await self._client.drain()

    def stop(self) -> None:
        self._timer.cancel()

    def _keep_alive(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE_SECONDS, self._keep_alive)
        if self._client.started:
            self._client.write(b": working\n\n")


class EventSink(_TurnSink):
    """A sub-agent's events are left out: to the client it is a tool."""

    _session = ""
    _spent = Spent()

    def write(self, event: Event) -> None:
        if event.agent:
            return
        if isinstance(event, StepEvent):
            self._session = event.session
        elif isinstance(event, UsageEvent):
            self._spent = event.usage
        self._client.write(b"event: %b\ndata: %b\n\n" % (event.type.encode(), _encode(event)))

    def fail(self, failure: Failure) -> TurnResult:
        """The turn could not store a result of its own."""
        error = TurnError(failure.code, failure.message, None, failure.retry_after)
        self.write(result := TurnResult(self._session, "failed", "", failure.code, self._spent, (), error))
        return result


class SpeechSink(_TurnSink):
    """The stream begins with the first step that gets through, so a refusal before it is an HTTP error."""

    def __init__(self, client: ClientSink, speech: Speech) -> None:
        super().__init__(client)
        self._speech = speech
        self._spoke = self._spoke_in_this_step = False

    def write(self, event: Event) -> None:
        if isinstance(event, UsageEvent):
            self._open()
        elif isinstance(event, StepEvent) and not event.agent:
            self._spoke_in_this_step = False
        elif isinstance(event, TextEvent) and not event.agent:
            self._say(event.text)

    def finish(self, output: str, usage: Usage, cut_off: bool) -> None:
        if not self._spoke and output:  # a layer answered in place of the model
            self._say(output)
        self._open()
        for event in self._speech.closing(usage, cut_off):
            self._client.write(event)

    def _say(self, text: str) -> None:
        self._open()
        gap = "\n\n" if self._spoke and not self._spoke_in_this_step else ""
        self._spoke = self._spoke_in_this_step = True
        self._client.write(self._speech.saying(gap + text))

    def _open(self) -> None:
        for event in () if self._client.started else self._speech.opening():
            self._client.write(event)


def note_spend(call: ProxiedCall, result: TurnResult) -> None:
    """For the access log, whose line for a turn has the sum of its model calls."""
    spent = result.usage
    call.usage = Usage(
        spent.input_tokens, spent.output_tokens, spent.cache_read_tokens, spent.cache_write_tokens
    )
    call.cost, call.turn_status = round(spent.usd * NANO), result.status
