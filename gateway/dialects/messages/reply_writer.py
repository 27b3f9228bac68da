"""Writes a `ModelReply` in Messages, whole or as events."""

from typing import Any

import msgspec

from gateway.dialects.common import sse
from gateway.dialects.common.json_values import Json, safe_name
from gateway.dialects.common.reply import Block, Unreadable
from gateway.dialects.common.reply_writer import Fields, OutputBlock, ReplyWriter
from middleware.messages import parse_arguments


class MessagesReplyWriter(ReplyWriter):
    """Each block becomes one content block. A refusal is told as text."""

    def _read_request(self, asked: Fields) -> None:
        # A client that didn't ask for thinking may well read only the first block.
        thinking = asked.get("thinking")
        mode = thinking.get("type") if isinstance(thinking, dict) else None
        self._shows_empty_reasoning = mode not in (None, "disabled")
        # When it resumes a session, Claude Code strips the thinking of replies that name another model.
        self._model = asked.get("model")

    def whole(self) -> Json:
        content = [self._whole_block(block) for block in self._output]
        return self._message(content, self._stop_reason())

    def _begin(self) -> None:
        self._send("message_start", message=self._message([], None))

    def _open(self, block: OutputBlock) -> None:
        self._send("content_block_start", index=block.index, content_block=_empty_block(block))

    def _delta(self, block: OutputBlock, text: str) -> None:
        if block.kind == "call":
            delta = {"type": "input_json_delta", "partial_json": text}
        elif block.kind == "reasoning":
            delta = {"type": "thinking_delta", "thinking": text}
        else:
            delta = {"type": "text_delta", "text": text}
        self._send("content_block_delta", index=block.index, delta=delta)

    def _close(self, block: OutputBlock) -> None:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": block.envelope}
            self._send("content_block_delta", index=block.index, delta=delta)
        self._send("content_block_stop", index=block.index)

    def _end(self) -> None:
        delta = {"stop_reason": self._stop_reason(), "stop_sequence": self._reply.stop_sequence or None}
        self._send("message_delta", delta=delta, usage=self._usage())
        self._send("message_stop")

    def _ping(self) -> None:
        self._send("ping")

    def _is_ready(self, block: Block) -> bool:
        # Clients take a message's last block for its answer, and a turn that is over needs no signature.
        is_bare_signature = block.kind == "reasoning" and block.ended and not block.pieces
        is_last = is_bare_signature and block is self._reply.blocks[-1]
        if is_last and self._output_of("text") and not self._output_of("call"):
            return False
        return super()._is_ready(block)

    def _whole_block(self, block: OutputBlock) -> Json:
        empty = _empty_block(block)
        if block.kind == "reasoning":
            return empty | {"thinking": block.text, "signature": block.envelope}
        if block.kind != "call":
            return empty | {"text": block.text}
        if parse_arguments(block.text) is not None:
            return empty | {"input": msgspec.Raw(block.text)}
        if not self._reply.finish:  # An empty object in their place would be acted on.
            raise Unreadable("made a tool call whose arguments are not a JSON object")
        return empty

    def _stop_reason(self) -> str:
        if self._output_of("refusal"):
            return "refusal"
        if self._reply.finish in ("max_tokens", "refusal"):
            return self._reply.finish
        if self._reply.finish == "unfinished":
            return "pause_turn"
        if self._reply.stop_sequence:
            return "stop_sequence"
        return "tool_use" if self._output_of("call") else "end_turn"

    def _message(self, content: list[Json], stop_reason: str | None) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model or self._reply.model,
            "content": content,
            "stop_reason": stop_reason,
            "stop_sequence": self._reply.stop_sequence if stop_reason == "stop_sequence" else None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        usage = self._reply.usage
        counts: Json = {
            "input_tokens": usage.input_tokens,
            "cache_read_input_tokens": usage.cache_read_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": usage.output_tokens,
        }
        if self._reply.reasoning_tokens:
            counts["output_tokens_details"] = {"thinking_tokens": self._reply.reasoning_tokens}
        return counts

    def _send(self, kind: str, **fields: Any) -> None:
        self._events.append(sse.encode({"type": kind, **fields}))


def _empty_block(block: OutputBlock) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": safe_name(block.call_id), "name": block.tool.name, "input": {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}
