"""A reply in no dialect. A reader adds to it as a provider sends, and a writer tells the client.

Whole replies take the same way as streams, so the two can't differ.
"""

import secrets
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from gateway.dialects.conversation.base import Json
from gateway.dialects.translation import reasoning_envelope as seals
from gateway.dialects.translation.toolset import Origin, Toolset
from middleware import Usage
from middleware.guardrails.json_text import is_json
from middleware.usage import NO_USAGE

MAX_TEXT = 64 * 2**20
_PIECE_OVERHEAD = 64

Kind = Literal["text", "refusal", "thought", "call"]
Finish = Literal["", "max_tokens", "refusal"]


class Unreadable(Exception):
    """Its text says what the provider did."""


@dataclass(eq=False)
class Block:
    kind: Kind
    pieces: list[str] = field(default_factory=list)
    id: str = ""
    tool: Origin | None = None
    signed: tuple[str, str] | None = None
    """Of a thought: the kind of its seal, and what the provider needs back."""
    ended: bool = False
    index: int = -1
    """Among those that the client gets, once it is open."""
    told: int = 0
    """Of its pieces."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def seal(self) -> str:
        return seals.seal(*self.signed or ("none", ""), len(self.text))

    @property
    def origin(self) -> Origin:
        assert self.tool is not None
        return self.tool


@dataclass
class Outcome:
    """What a reply says besides its blocks."""

    model: str
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    blocks: list[Block] = field(default_factory=list)
    finish: Finish = ""
    usage: Usage = NO_USAGE
    reasoning_tokens: int = 0

    @property
    def has_calls(self) -> bool:
        return any(block.kind == "call" for block in self.blocks)


class Writer(ABC):
    """Blocks come one at a time: `open`, any number of `more`, and `close`."""

    shows_empty_thoughts = True

    def __init__(self, outcome: Outcome, asked: Json, emit: Callable[[bytes], None]) -> None:
        self._outcome, self._emit = outcome, emit

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def open(self, block: Block) -> None: ...

    @abstractmethod
    def more(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def close(self, block: Block) -> None: ...

    @abstractmethod
    def end(self) -> None: ...


class Blocks:
    """Puts in a row what a provider may interleave: the first streams, and the others wait for its end."""

    def __init__(self, outcome: Outcome, tools: Toolset, writer: Writer, streams: bool) -> None:
        self.outcome = outcome
        self._tools, self._writer, self._streams = tools, writer, streams
        self._by_key: dict[Hashable, Block] = {}
        self._row: deque[Block] = deque()
        self._ids: set[str] = set()
        self._size = self._next_look = 0

    def __getitem__(self, key: Hashable) -> Block:
        return self._by_key[key]

    def get(self, key: Hashable, kind: Kind) -> Block:
        if (block := self._by_key.get(key)) is None or (block.ended and kind != "call"):
            block = self._by_key[key] = Block(kind)
            self._row.append(block)
            self._grow(0)
        return block

    def add(self, key: Hashable, kind: Kind, text: Any) -> None:
        if not isinstance(text, str | None):
            raise TypeError
        if text:
            if (block := self.get(key, kind)).ended:
                if text.strip():
                    raise Unreadable("added to a tool call that was already whole")
                return
            block.pieces.append(text)
            self._grow(len(text))

    def name_call(self, key: Hashable, call_id: Any, name: Any) -> None:
        block = self.get(key, "call")
        block.id = block.id or str(call_id or "")
        if name and block.tool is None:
            block.tool = self._tools.origin_of(str(name))

    def end(self, key: Hashable) -> None:
        if (block := self._by_key.get(key)) is not None:
            block.ended = True

    def end_call_if_whole(self) -> None:
        """For chat, which never says that a call has ended."""
        if (
            len(self._row) > 1
            and (first := self._row[0]).kind == "call"
            and len(first.pieces) > self._next_look
        ):
            first.ended = is_json(first.text)
            self._next_look = len(first.pieces) * 9 // 8  # ever more seldom, which keeps the whole linear

    def tell(self, last: bool = False) -> None:
        while self._row:
            block = self._row[0]
            block.ended |= last
            if block.kind == "call" and block.ended and not block.text.strip():
                block.pieces.append("{}")
            if block.index < 0 and self._is_worth_telling(block):
                self._open(block)
            if block.index >= 0 and self._streams:
                if block.told < len(block.pieces):
                    self._writer.more(block, "".join(block.pieces[block.told :]))
                    block.told = len(block.pieces)
                if block.ended:
                    self._writer.close(block)
            if not block.ended:
                return
            self._row.popleft()
            self._next_look = 0

    def _is_worth_telling(self, block: Block) -> bool:
        if block.kind == "call":
            if block.ended and block.tool is None:
                raise Unreadable("made a tool call without a name")
            return block.tool is not None and bool(block.id or block.pieces)
        signed = block.ended and bool(block.signed and block.signed[1])
        return bool(block.pieces) or (signed and self._writer.shows_empty_thoughts)

    def _open(self, block: Block) -> None:
        if block.kind == "call":
            if not block.id or block.id in self._ids:
                block.id = f"call_{secrets.token_hex(12)}"
            self._ids.add(block.id)
        block.index = len(self.outcome.blocks)
        self.outcome.blocks.append(block)
        if self._streams:
            self._writer.open(block)

    def _grow(self, size: int) -> None:
        self._size += size + _PIECE_OVERHEAD
        if self._size > MAX_TEXT:
            raise Unreadable(f"sent more than the {MAX_TEXT >> 20} MiB that can be translated")


class Reader(ABC):
    """Raises whatever indexing does, for a reply of another shape."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._outcome = blocks, blocks.outcome

    @abstractmethod
    def event(self, event: Json) -> None: ...

    @abstractmethod
    def whole(self, reply: Json) -> None: ...

    def _note(self, reply: Json) -> None:
        """Usage is the meter's to read, but for the part of it that costs the same as the rest."""
        if isinstance(model := reply.get("model"), str) and model:
            self._outcome.model = model
        if isinstance(usage := reply.get("usage"), dict):
            details = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
            counts = details if isinstance(details, dict) else {}
            if isinstance(count := counts.get("reasoning_tokens") or counts.get("thinking_tokens"), int):
                self._outcome.reasoning_tokens = count


def openai_usage(outcome: Outcome, prompt: str, output: str) -> Json:
    usage = outcome.usage
    cache: Json = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        f"{prompt}_tokens": usage.prompt_tokens,
        f"{prompt}_tokens_details": cache,
        f"{output}_tokens": usage.output_tokens,
        f"{output}_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }
