"""A session's state, which is nothing but its log played back. The entries are a stored format."""

from collections.abc import Iterable
from typing import Protocol

import msgspec
from msgspec import Struct

from middleware.events import Spent, TurnResult
from middleware.messages import Message, ToolResult, ToolUse


class Began(Struct, tag="began"):
    turn: str
    """Random, and the stem of its calls' idempotency keys."""
    message: Message


class Said(Struct, tag="said"):
    message: Message
    spent: Spent
    context_tokens: int = 0
    """The provider's count of the prompt and this reply."""


class Started(Struct, tag="started"):
    """The intent to run a call that is not idempotent. With no result after it, its outcome is unknown."""

    call: str


class Finished(Struct, tag="finished"):
    result: ToolResult
    spent: Spent


class Compacted(Struct, tag="compacted"):
    """What the model is shown from now on. The messages themselves stay."""

    summary: str = ""
    start: int = 0
    """The first message that the summary doesn't cover."""
    shrunk_before: int = 0


class Ended(Struct, tag="ended"):
    result: TurnResult


Entry = Began | Said | Started | Finished | Compacted | Ended

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Entry).decode_lines


class Log(Protocol):
    def append(self, line: bytes) -> None: ...

    async def flush(self) -> None:
        """Returns once all that was appended is stored."""

    def flush_soon(self) -> None:
        """Within a few milliseconds, so that results which come together share a write."""

    def close(self, status: str) -> None:
        """The next flush also unlocks the session."""


class Transcript:
    """Without a log, it lasts only as long as its turn."""

    def __init__(self, log: Log | None = None, stored: Iterable[bytes] = ()) -> None:
        self.log = log
        self.messages: list[Message] = []
        self.compacted = Compacted()
        self.counted = (0, 0)
        """The last count of tokens from a provider, and how many messages it covered."""
        self.turn_id = ""
        self.turn_start = 0
        self.steps = 0
        self.acted = False
        """Whether this turn has begun a call that is not idempotent."""
        self.spent = Spent()
        self.result: TurnResult | None = None
        """Of the last turn, unless it has gone on since."""
        self.open_calls: dict[str, ToolUse] = {}
        self.started: set[str] = set()
        self._results: dict[str, ToolResult] = {}
        for entry in _decode(b"\n".join(stored)):
            self._apply(entry)

    def add(self, entry: Entry) -> None:
        if self.log is not None:
            self.log.append(_encode(entry))
        self._apply(entry)

    async def flush(self) -> None:
        if self.log is not None:
            await self.log.flush()

    def flush_soon(self) -> None:
        if self.log is not None:
            self.log.flush_soon()

    def last_reply(self) -> Message | None:
        """Of this turn."""
        for index in range(len(self.messages) - 1, self.turn_start, -1):
            if self.messages[index].role == "assistant":
                return self.messages[index]
        return None

    def results(self) -> list[ToolResult]:
        """Of the last reply's calls, as far as they have any."""
        return list(self._results.values())

    def _apply(self, entry: Entry) -> None:
        self.result = None
        if isinstance(entry, Said):
            self.messages.append(message := entry.message)
            self.spent = entry.spent
            if message.role == "assistant":
                self.steps += 1
                self.open_calls, self.started, self._results = (
                    {call.id: call for call in message.calls},
                    set(),
                    {},
                )
                if entry.context_tokens:
                    self.counted = entry.context_tokens, len(self.messages)
        elif isinstance(entry, Finished):
            del self.open_calls[entry.result.id]
            self._results[entry.result.id], self.spent = entry.result, entry.spent
            if not self.open_calls:
                self._results = {call.id: self._results[call.id] for call in self.messages[-1].calls}
                self.messages.append(Message("tool", tuple(self._results.values())))
        elif isinstance(entry, Started):
            self.started.add(entry.call)
            self.acted = True
        elif isinstance(entry, Began):
            self.turn_id, self.turn_start, self.steps, self.spent = entry.turn, len(self.messages), 0, Spent()
            self.messages.append(entry.message)
            self.acted = False
        elif isinstance(entry, Compacted):
            self.compacted, self.counted = entry, (0, 0)
        else:
            self.result, self.spent = entry.result, entry.result.usage
