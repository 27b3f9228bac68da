"""Reads a reply in Messages, whole or in events. A whole block is read as one that starts and stops."""

from typing import Any

from gateway.dialects.common.json_values import Json, as_text, decode, other_fields
from gateway.dialects.common.reasoning_envelope import Signature
from gateway.dialects.common.reply import Block, BlockKind, ModelReply
from gateway.dialects.common.reply_reader import ReplyReader
from middleware.messages import Opaque, Part, Reasoning, Text, ToolUse

_KINDS: dict[str, BlockKind] = {
    "text": "text",
    "thinking": "reasoning",
    "redacted_thinking": "reasoning",
    "tool_use": "call",
}


class MessagesReplyReader(ReplyReader):
    """Each content block becomes one block of the reply."""

    dialect = "messages"

    def __init__(self, reply: ModelReply, choices: int = 1) -> None:
        super().__init__(reply, choices)
        self._blocks: dict[Any, Block] = {}
        """The latest block at each index."""
        self._other_pieces: dict[Block, dict[str, list[str]]] = {}
        """The deltas of fields that have no neutral form, by block and field."""

    def finish(self) -> None:
        super().finish()
        for index in self._blocks:  # Some servers leave out the event that stops a block.
            self._stop(index)

    def _event(self, event: Json) -> None:
        kind = event.get("type")
        index = event.get("index")
        if kind == "content_block_delta":
            self._read_delta(index, event["delta"])
        elif kind == "content_block_start":
            self._start(index, event["content_block"])
        elif kind == "content_block_stop":
            self._stop(index)
        elif kind == "message_start":
            self._read_summary(event["message"])
        elif kind == "message_delta":
            self._read_summary(event)
            self._read_reason(event["delta"].get("stop_reason"))
            self._complete = True  # Some servers give no reason.

    def _whole(self, body: Json) -> None:
        self._read_summary(body)
        self._read_reason(body.get("stop_reason"))
        for index, source in enumerate(body["content"]):
            self._start(index, source)
            self._stop(index)

    def _start(self, index: Any, source: Json) -> Block:
        self._stop(index)
        block = self._reply.open(Block(_KINDS.get(source["type"], "opaque"), source))
        self._blocks[index] = block
        if source["type"] == "tool_use":
            block.name_call(as_text(source.get("id")), as_text(source.get("name")))
        elif source["type"] == "redacted_thinking":
            block.signature = Signature("redacted", as_text(source["data"]))
        elif source["type"] == "thinking":
            self._reply.add(block, source.get("thinking"))
            if "signature" in source:
                _add_signature(block, source["signature"])
        elif source["type"] == "text":
            self._reply.add(block, source.get("text"))
        return block

    def _stop(self, index: Any) -> None:
        block = self._blocks.get(index)
        if block is None or block.ended:
            return
        if block.kind == "call" and not block.pieces:  # Its arguments came whole, at its start.
            self._reply.add(block, as_text(block.source.get("input")))
        block.ended = True

    def _read_delta(self, index: Any, delta: Json) -> None:
        for name, value in delta.items():
            if name == "type":
                continue
            block = self._blocks.get(index)
            if name in ("text", "thinking"):
                # Some servers send a delta without a start, or after the start of another kind.
                if block is None or block.ended or block.kind != _KINDS[name]:
                    if not value:
                        continue
                    block = self._start(index, {"type": name})
                self._reply.add(block, value)
            elif block is None:
                continue
            elif name == "partial_json" and block.kind == "call":
                self._reply.add(block, value)
            elif name == "signature" and block.kind == "reasoning":
                _add_signature(block, value)
            elif name == "citation":
                block.source["citations"] = block.source.get("citations") or []
                block.source["citations"].append(value)
            elif value and isinstance(value, str):
                self._other_pieces.setdefault(block, {}).setdefault(name, []).append(value)

    def _parts(self) -> list[Part]:
        return [self._part(block) for block in self._reply.blocks]

    def _part(self, block: Block) -> Part:
        source = dict(block.source)
        for name, pieces in self._other_pieces.get(block, {}).items():
            if name == "partial_json":  # Of a tool that the provider runs.
                source["input"] = decode("".join(pieces).encode())
            else:
                source[name] = (source.get(name) or "") + "".join(pieces)
        if block.kind == "text":
            return Text(block.text, other_fields(source, "type", "text"))
        if block.kind == "call":
            extra = other_fields(source, "type", "id", "name", "input")
            return ToolUse(block.call_id, block.tool_name, block.text, extra)
        if block.kind == "opaque":
            return Opaque(source)
        if block.pieces:
            source["thinking"] = block.text
        if block.signature.kind == "signature" and block.signature.data:
            source["signature"] = block.signature.data
        return Reasoning(block.text, source)


def _add_signature(block: Block, piece: Any) -> None:
    block.signature = Signature("signature", block.signature.data + as_text(piece))
