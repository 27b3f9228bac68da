"""`ReplyWriter`: tells a client of a `ModelReply` in its dialect, whole or as events.

It serves translation, `agent/NAME` and a layer's `Answer`. A provider may interleave its blocks, but a
client gets them one at a time: the first streams, and the others wait for its end.
"""

import json
import re
import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

from gateway.dialects.common import reasoning_envelope
from gateway.dialects.common.json_values import Json
from gateway.dialects.common.reply import Block, BlockKind, ModelReply, Unreadable
from gateway.dialects.common.toolset import ClientTool, Toolset
from middleware.guardrails.json_text import is_json

_opens_an_object = re.compile(r'\s*\{\s*(?:"|$)').match


class Fields(Protocol):
    """A client's request, decoded or not."""

    def get(self, name: str, /) -> Any: ...


@dataclass(eq=False, slots=True, kw_only=True)
class OutputBlock:
    """A block as the client gets it."""

    block: Block
    kind: BlockKind
    index: int
    """Its place among the blocks that the client gets."""
    position: int
    """Its place among the reply's blocks."""
    call_id: str
    tool: ClientTool
    pieces_sent: int = 0

    @property
    def text(self) -> str:
        return self.block.text

    @property
    def envelope(self) -> str:
        return reasoning_envelope.wrap(self.block.signature, len(self.text))


class ReplyWriter(ABC):
    """Writes one reply.

    Call `flush` whenever the reply has grown, and with `last` once it is over. Then call `ending` for a
    stream, or else `whole`. `asked` is the client's request. `tools` is given if that was translated.
    """

    def __init__(
        self, reply: ModelReply, *, reply_id: str, streams: bool, asked: Fields, tools: Toolset | None = None
    ) -> None:
        self._reply = reply
        self._id = reply_id
        self._streams = streams
        self._tools = tools
        self._created = int(time.time())
        self._output: list[OutputBlock] = []
        self._events: list[bytes] = []
        self._begun = False
        self._call_ids: set[str] = set()
        self._position = 0
        """The place in the reply of the block whose turn it is."""
        self._current: OutputBlock | None = None
        """That block, once the client has been told of it."""
        self._next_check = 0
        self._shows_empty_reasoning = True
        self._read_request(asked)

    def flush(self, last: bool = False) -> list[bytes]:
        """Returns the events that are due, but never those that end the stream. Raises `Unreadable`."""
        if self._streams and not self._begun:
            self._begun = True
            self._begin()
        blocks = self._reply.blocks
        while self._position < len(blocks):
            block = blocks[self._position]
            if block.kind != "opaque" and not self._advance(block, last):
                break
            self._position += 1
            self._current = None
            self._next_check = 0
        return self._take_events()

    def ending(self) -> list[bytes]:
        """Returns the events that tell the client that the reply is whole."""
        self._end()
        return self._take_events()

    def keep_alive(self) -> list[bytes]:
        """Returns what tells the client of a stream that has begun to wait on."""
        self._ping()
        return self._take_events()

    @abstractmethod
    def whole(self) -> Json:
        """Returns the body of an unstreamed reply. Raises `Unreadable`."""

    @abstractmethod
    def _read_request(self, asked: Fields) -> None:
        """Takes from the request what shapes the reply, and sets up the subclass's state."""

    # A stream is `_begin`; for each block `_open`, any number of `_delta` and `_close`; and `_end`.
    # Each appends to `_events`.

    @abstractmethod
    def _begin(self) -> None:
        """Appends the events that open a stream."""

    @abstractmethod
    def _open(self, block: OutputBlock) -> None:
        """Appends the events that announce a block, without its text."""

    @abstractmethod
    def _delta(self, block: OutputBlock, text: str) -> None:
        """Appends the event for a piece of a block's text, or of a call's arguments."""

    @abstractmethod
    def _close(self, block: OutputBlock) -> None:
        """Appends the events that end a block."""

    @abstractmethod
    def _end(self) -> None:
        """Appends the events with the finish reason and the usage, and the last one."""

    def _ping(self) -> None:
        """Appends a sign of life. It is a comment, unless the dialect has an event for that."""
        self._events.append(b": keep-alive\n\n")

    def _may_close(self, block: Block) -> bool:
        """Whether a block that has ended can be closed before the reply is over."""
        return True

    def _free_text(self, call: OutputBlock) -> str:
        """Returns the input of a tool that takes free text. Some models write it bare, and not in JSON."""
        arguments = call.text
        try:
            value = json.loads(arguments, strict=False)
        except (ValueError, RecursionError):
            was_cut_off = bool(self._reply.finish) and call.block is self._reply.blocks[-1]
            # Half of a script must not be run.
            return "" if was_cut_off or _opens_an_object(arguments) else arguments
        if isinstance(value, dict):
            value = value.get("input")
        if not isinstance(value, str):
            return arguments
        return value.encode(errors="replace").decode()  # JSON may spell a lone surrogate.

    def _output_of(self, kind: BlockKind) -> list[OutputBlock]:
        return [block for block in self._output if block.kind == kind]

    def _advance(self, block: Block, last: bool) -> bool:
        """Sends what is new of the block whose turn it is, and returns whether that was all of it."""
        if last:
            block.ended = True
        if block.kind == "call":
            self._settle_call(block)
        if self._current is None and self._is_ready(block):
            self._current = self._add_output(block)
        output = self._current
        if output is None or not self._streams:
            return block.ended
        if output.pieces_sent < len(block.pieces):
            self._delta(output, "".join(block.pieces[output.pieces_sent :]))
            output.pieces_sent = len(block.pieces)
        is_over = block.ended and (last or self._may_close(block))
        if is_over:
            self._close(output)
        return is_over

    def _settle_call(self, call: Block) -> None:
        """Ends a call that holds others up once its arguments are whole, and gives an ended one some."""
        if not call.ended and not call.end_is_announced:
            holds_others_up = self._position + 1 < len(self._reply.blocks)
            if holds_others_up and len(call.pieces) > self._next_check:
                call.ended = is_json(call.text)
                self._next_check = len(call.pieces) * 9 // 8  # Ever more seldom, which keeps it linear.
        if not call.ended:
            return
        if not call.tool_name:
            raise Unreadable("made a tool call without a name")
        if not call.text.strip():
            call.pieces.append("{}")

    def _is_ready(self, block: Block) -> bool:
        """Whether there is enough of a block to tell the client of it."""
        if block.kind == "call":
            return bool(block.tool_name and (block.call_id or block.pieces))
        if block.pieces:
            return True
        return block.ended and bool(block.signature.data) and self._shows_empty_reasoning

    def _add_output(self, block: Block) -> OutputBlock:
        call_id = block.call_id
        if block.kind == "call":
            if not call_id or call_id in self._call_ids:
                call_id = f"call_{secrets.token_hex(12)}"
            self._call_ids.add(call_id)
        tool = self._tools.client_tool(block.tool_name) if self._tools else ClientTool(block.tool_name)
        output = OutputBlock(
            block=block,
            kind=block.kind,
            index=len(self._output),
            position=self._position,
            call_id=call_id,
            tool=tool,
        )
        self._output.append(output)
        if self._streams:
            self._open(output)
        return output

    def _take_events(self) -> list[bytes]:
        events = self._events
        self._events = []
        return events
