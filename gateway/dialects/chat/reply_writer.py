"""Writes a `ModelReply` as a chat completion, whole or in chunks."""

from typing import Any

from gateway.dialects.common import sse
from gateway.dialects.common.json_values import Json
from gateway.dialects.common.openai.usage import usage_object
from gateway.dialects.common.reply import BlockKind
from gateway.dialects.common.reply_writer import Fields, OutputBlock, ReplyWriter

_FINISH_REASONS = {"max_tokens": "length", "unfinished": "length", "refusal": "content_filter"}
_TEXT_FIELDS: dict[BlockKind, str] = {
    "reasoning": "reasoning_content",
    "text": "content",
    "refusal": "refusal",
}


class ChatReplyWriter(ReplyWriter):
    """Blocks of one kind run together in one field, and calls go in a list."""

    # How many have been closed, since chat numbers each kind from 0.
    _calls = 0
    _details = 0

    def _read_request(self, asked: Fields) -> None:
        options = asked.get("stream_options")
        self._sends_usage = isinstance(options, dict) and bool(options.get("include_usage"))

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": None, "refusal": None}
        if self._output_of("text") or not self._output:
            message["content"] = ""
        for kind, field in _TEXT_FIELDS.items():
            text = self._reply.text_of(kind)
            if text:
                message[field] = text
        reasoning = self._output_of("reasoning")
        if reasoning:
            message["reasoning_details"] = [_detail(block, index) for index, block in enumerate(reasoning)]
        calls = self._output_of("call")
        if calls:
            message["tool_calls"] = [self._whole_call(block) for block in calls]
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._finish_reason()}
        return self._completion("chat.completion", choices=[choice], usage=self._usage())

    def _begin(self) -> None:
        delta = {"role": "assistant"}
        if self._tools is None:  # The gateway's own replies are all text, and clients append each content.
            delta["content"] = ""
        self._send_delta(delta)

    def _open(self, block: OutputBlock) -> None:
        if block.kind == "call" and block.tool.kind == "function":
            self._send_call(_call(block, ""))

    def _delta(self, block: OutputBlock, text: str) -> None:
        if block.kind != "call":
            self._send_delta({_TEXT_FIELDS[block.kind]: text})
        elif block.tool.kind == "function":
            self._send_call({"function": {"arguments": text}})

    def _close(self, block: OutputBlock) -> None:
        if block.kind == "reasoning":
            self._send_delta({"reasoning_details": [_detail(block, self._details)]})
            self._details += 1
        elif block.kind == "call":
            if block.tool.kind != "function":  # Free text can be taken only out of whole arguments.
                self._send_call(self._whole_call(block))
            self._calls += 1

    def _end(self) -> None:
        delta = {} if self._output else {"content": ""}
        self._send_delta(delta, self._finish_reason())
        if self._sends_usage:
            chunk = self._completion("chat.completion.chunk", choices=[], usage=self._usage())
            self._events.append(sse.encode(chunk, named=False))
        self._events.append(b"data: [DONE]\n\n")

    def _whole_call(self, block: OutputBlock) -> Json:
        return _call(block, self._free_text(block) if block.tool.kind == "custom" else block.text)

    def _finish_reason(self) -> str:
        if self._reply.finish in _FINISH_REASONS:
            return _FINISH_REASONS[self._reply.finish]
        return "tool_calls" if self._output_of("call") else "stop"

    def _usage(self) -> Json:
        return usage_object(
            self._reply.usage, self._reply.reasoning_tokens, prompt="prompt", output="completion"
        )

    def _completion(self, kind: str, **fields: Any) -> Json:
        return {
            "id": f"chatcmpl-{self._id}",
            "object": kind,
            "created": self._created,
            "model": self._reply.model,
            **fields,
        }

    def _send_call(self, fragment: Json) -> None:
        self._send_delta({"tool_calls": [{"index": self._calls, **fragment}]})

    def _send_delta(self, delta: Json, finish_reason: str | None = None) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        chunk = self._completion("chat.completion.chunk", choices=[choice])
        self._events.append(sse.encode(chunk, named=False))


def _detail(reasoning: OutputBlock, index: int) -> Json:
    """Returns the envelope in OpenRouter's form, which many clients know to send back."""
    return {"type": "reasoning.encrypted", "data": reasoning.envelope, "index": index}


def _call(block: OutputBlock, arguments: str) -> Json:
    tool = block.tool
    if tool.kind == "custom":
        body = {"name": tool.name, "input": arguments}
    else:
        body = {"name": tool.name, "arguments": arguments}
    return {"id": block.call_id, "type": tool.kind, tool.kind: body}
