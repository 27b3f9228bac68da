"""Writes a `ModelReply` in Responses, whole or as events."""

from typing import Any, NamedTuple

from gateway.dialects.common import sse
from gateway.dialects.common.json_values import Json, without_nulls
from gateway.dialects.common.openai.usage import usage_object
from gateway.dialects.common.reply import Block
from gateway.dialects.common.reply_writer import Fields, OutputBlock, ReplyWriter
from middleware.guardrails.json_text import is_json
from middleware.messages import parse_arguments


class _TextNames(NamedTuple):
    """What Responses calls the parts of one kind of text."""

    part_event: str
    text_event: str
    text_field: str
    index_field: str


_TEXT_NAMES = {
    "text": _TextNames("content_part", "output_text", "text", "content_index"),
    "refusal": _TextNames("content_part", "refusal", "refusal", "content_index"),
    "reasoning": _TextNames("reasoning_summary_part", "reasoning_summary_text", "text", "summary_index"),
}
_INCOMPLETE_REASONS = {
    "max_tokens": "max_output_tokens",
    "unfinished": "max_output_tokens",
    "refusal": "content_filter",
}
_ID_PREFIXES = {
    "text": "msg",
    "refusal": "msg",
    "reasoning": "rs",
    "function": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
}
_ECHOED_FIELDS = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature"),
    *("text", "tool_choice", "top_p"),
)


class ResponsesReplyWriter(ReplyWriter):
    """Each block becomes one output item, with one part."""

    _sequence_number = 0

    def _read_request(self, asked: Fields) -> None:
        self._echoed: Json = {}
        if self._tools is not None:  # Only a translated request's settings have reached a model.
            self._echoed = without_nulls({name: asked.get(name) for name in _ECHOED_FIELDS})

    def whole(self) -> Json:
        reply = self._reply
        reason = _INCOMPLETE_REASONS.get(reply.finish)
        return self._response("incomplete" if reason else "completed") | {
            "output": [self._item(block, done=True) for block in self._output],
            "incomplete_details": {"reason": reason} if reason else None,
            "usage": usage_object(reply.usage, reply.reasoning_tokens, prompt="input", output="output"),
        }

    def _begin(self) -> None:
        self._send("created", response=self._response("in_progress"))
        self._send("in_progress", response=self._response("in_progress"))

    def _open(self, block: OutputBlock) -> None:
        self._send("output_item.added", output_index=block.index, item=self._item(block, done=False))

    def _delta(self, block: OutputBlock, text: str) -> None:
        place = self._place(block)
        if block.kind != "call":
            names = _TEXT_NAMES[block.kind]
            if not block.pieces_sent:
                self._send(f"{names.part_event}.added", **place, part=_part(block, ""))
            self._send(f"{names.text_event}.delta", **place, delta=text, **_logprobs(block))
        elif block.tool.kind == "function":
            self._send("function_call_arguments.delta", **place, delta=text)

    def _close(self, block: OutputBlock) -> None:
        place = self._place(block)
        item = self._item(block, done=True)
        if block.kind != "call" and block.pieces_sent:
            names = _TEXT_NAMES[block.kind]
            text = {names.text_field: block.text}
            self._send(f"{names.text_event}.done", **place, **text, **_logprobs(block))
            self._send(f"{names.part_event}.done", **place, part=_part(block, block.text))
        elif item["type"] == "function_call":
            self._send(
                "function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
            )
        elif item["type"] == "custom_tool_call":  # Free text can be taken only out of whole arguments.
            self._send("custom_tool_call_input.delta", **place, delta=item["input"])
            self._send("custom_tool_call_input.done", **place, input=item["input"])
        self._send("output_item.done", output_index=block.index, item=item)

    def _end(self) -> None:
        whole = self.whole()
        self._send(whole["status"], response=whole)

    def _ping(self) -> None:
        """Codex counts events, and not comments. Of those that the SDKs know, only this one says nothing."""
        empty = empty_response(self._id, model=self._reply.model, status="in_progress", created=self._created)
        self._send("in_progress", response=empty)

    def _may_close(self, block: Block) -> bool:
        """A text's phase depends on what follows it."""
        return block.kind != "text" or block is not self._reply.blocks[-1]

    def _phase(self, text: OutputBlock) -> Json:
        """Other dialects have no phase, so it is told only before a call, and at the end."""
        if self._tools is None or text.kind != "text":
            return {}
        blocks = self._reply.blocks
        if text.position + 1 < len(blocks):
            return {"phase": "commentary"} if blocks[text.position + 1].kind == "call" else {}
        return {} if self._reply.finish or self._output_of("call") else {"phase": "final_answer"}

    def _response(self, status: str) -> Json:
        empty = empty_response(self._id, model=self._reply.model, status=status, created=self._created)
        return empty | self._echoed

    def _item(self, block: OutputBlock, done: bool) -> Json:
        """Returns a block's item: empty as it is announced, or whole once it is `done`."""
        if block.kind == "call":
            return self._call_item(block, done)
        item_id = self._item_id(block)
        parts = [_part(block, block.text)] if done and block.block.pieces else []
        if block.kind != "reasoning":
            status = "completed" if done else "in_progress"
            message = {
                "type": "message",
                "id": item_id,
                "status": status,
                "role": "assistant",
                "content": parts,
            }
            return message | self._phase(block) if done else message
        item: Json = {"type": "reasoning", "id": item_id, "summary": parts}
        if done:
            item["encrypted_content"] = block.envelope
        return item

    def _call_item(self, block: OutputBlock, done: bool) -> Json:
        arguments = ""
        status = "in_progress"
        if done:
            arguments = block.text
            status = "completed" if is_json(arguments) else "incomplete"
        tool = block.tool
        item = {"id": self._item_id(block), "status": status, "call_id": block.call_id}
        if tool.kind == "tool_search":
            parsed = parse_arguments(arguments) or {}
            return {"type": "tool_search_call", **item, "execution": "client", "arguments": parsed}
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.kind == "custom":
            text = self._free_text(block) if done else ""
            if text:
                item["status"] = "completed"
            return {"type": "custom_tool_call", **item, "input": text}
        if tool.namespace == "collaboration":  # Codex otherwise takes a sub-agent's task to be encrypted.
            return {"type": "function_call", **item, "arguments": arguments, "encrypted_function_args": []}
        return {"type": "function_call", **item, "arguments": arguments}

    def _item_id(self, block: OutputBlock) -> str:
        kind = block.tool.kind if block.kind == "call" else block.kind
        return f"{_ID_PREFIXES[kind]}_{self._id}{block.index:04x}"

    def _place(self, block: OutputBlock) -> Json:
        """Returns the fields by which an event says what it is about."""
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place[_TEXT_NAMES[block.kind].index_field] = 0
        return place

    def _send(self, step: str, **fields: Any) -> None:
        event = {"type": f"response.{step}", "sequence_number": self._sequence_number, **fields}
        self._sequence_number += 1
        self._events.append(sse.encode(event))


def empty_response(reply_id: str, *, model: str, status: str, created: int) -> Json:
    """Returns a response with no output, and every field that the SDKs require."""
    return {
        "id": f"resp_{reply_id}",
        "object": "response",
        "created_at": created,
        "model": model,
        "status": status,
        "error": None,
        "output": [],
        "store": False,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def _part(block: OutputBlock, text: str) -> Json:
    if block.kind == "text":
        return {"type": "output_text", "text": text, "annotations": []}
    if block.kind == "refusal":
        return {"type": "refusal", "refusal": text}
    return {"type": "summary_text", "text": text}


def _logprobs(block: OutputBlock) -> Json:
    """The SDKs require this field in the events of a text, and only there."""
    return {"logprobs": []} if block.kind == "text" else {}
