import time
from collections.abc import Callable, Hashable
from itertools import count
from typing import Any

from gateway.dialects import sse
from gateway.dialects.conversation.base import Json, text_of
from gateway.dialects.translation.prompt import PARAGRAPH
from gateway.dialects.translation.reply import (
    Block,
    Blocks,
    Kind,
    Outcome,
    Reader,
    Unreadable,
    Writer,
    openai_usage,
)
from gateway.dialects.translation.toolset import free_text_in
from middleware.guardrails.json_text import is_json
from middleware.messages import ToolUse

_DELTAS: dict[Any, Kind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "refusal",
    "response.reasoning_summary_text.delta": "thought",
    "response.reasoning_text.delta": "thought",
    "response.function_call_arguments.delta": "call",
}
_REASONS = {"max_tokens": "max_output_tokens", "refusal": "content_filter"}
_STEPS = {
    "text": ("content_part", "output_text", "text"),
    "refusal": ("content_part", "refusal", "refusal"),
    "thought": ("reasoning_summary_part", "reasoning_summary_text", "text"),
}
_ID_PREFIXES = {"thought": "rs", "function": "fc", "custom": "ctc", "tool_search": "tsc"}
_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature"),
    *("text", "tool_choice", "top_p"),
)


class ResponsesReader(Reader):
    """An item is known by its `output_index`, or where a server leaves that out, by its id."""

    def __init__(self, blocks: Blocks) -> None:
        super().__init__(blocks)
        self._unfinished: set[tuple[Any, Kind]] = set()
        self._finished = 0

    def event(self, event: Json) -> None:
        kind, place = event.get("type"), event.get("output_index", event.get("item_id"))
        if (piece := _DELTAS.get(kind)) is not None:
            self._unfinished.add((place, piece))
            self._blocks.add((place, piece), piece, event["delta"])
        elif kind == "response.reasoning_summary_part.added" and (place, "thought") in self._unfinished:
            self._blocks.add((place, "thought"), "thought", PARAGRAPH)
        elif kind == "response.output_item.added" and (item := event["item"])["type"] == "function_call":
            place = (item.get("id") or item.get("call_id")) if place is None else place
            self._unfinished.add((place, "call"))
            self._blocks.name_call((place, "call"), item.get("call_id"), item.get("name"))
        elif kind == "response.output_item.done":
            self._finish_item(place, event["item"])
        elif kind in ("response.completed", "response.incomplete"):
            self.whole({"output": []} | event["response"])
        elif kind == "response.created":
            self._note(event["response"])

    def whole(self, reply: Json) -> None:
        self._note(reply)
        if reply.get("error") or reply.get("status") in ("failed", "cancelled"):
            raise Unreadable("ended its reply with an error")
        for index, item in list(enumerate(reply["output"] or ()))[self._finished :]:
            self._finish_item(index, item)
        if reply.get("incomplete_details") or reply.get("status") == "incomplete":
            filtered = (reply.get("incomplete_details") or {}).get("reason") == "content_filter"
            self._outcome.finish = "refusal" if filtered else "max_tokens"

    def _finish_item(self, index: Any, item: Json) -> None:
        self._finished += 1
        places = index, item.get("id"), item.get("call_id"), None
        if item["type"] == "message":
            self._finish(places, "text", "".join(text_of(each.get("text")) for each in item["content"]))
            self._finish(places, "refusal", "".join(text_of(each.get("refusal")) for each in item["content"]))
        elif item["type"] == "function_call":
            key = self._finish(places, "call", text_of(item.get("arguments")))
            self._blocks.name_call(key, item.get("call_id"), item["name"])
        elif item["type"] == "reasoning":
            shown = item.get("summary") or item.get("content") or ()
            key = self._finish(places, "thought", PARAGRAPH.join(text_of(each.get("text")) for each in shown))
            self._blocks[key].signed = "encrypted", text_of(item.get("encrypted_content"))

    def _finish(self, places: tuple[Any, ...], kind: Kind, text: str) -> Hashable:
        """Adds what its deltas have not brought."""
        key = next(((place, kind) for place in places if (place, kind) in self._unfinished), (object(), kind))
        self._unfinished.discard(key)
        if text.startswith(so_far := self._blocks.get(key, kind).text):
            self._blocks.add(key, kind, text[len(so_far) :])
        self._blocks.end(key)
        return key


class ResponsesWriter(Writer):
    def __init__(self, outcome: Outcome, asked: Json, emit: Callable[[bytes], None]) -> None:
        super().__init__(outcome, asked, emit)
        self._echoed = {name: asked[name] for name in _ECHOED if asked.get(name) is not None}
        self._created = int(time.time())
        self._numbers = count()

    def whole(self) -> Json:
        outcome, reason = self._outcome, _REASONS.get(self._outcome.finish)
        return self._response("incomplete" if reason else "completed") | {
            "output": [self._item(block, done=True) for block in outcome.blocks],
            "incomplete_details": {"reason": reason} if reason else None,
            "usage": openai_usage(outcome, "input", "output"),
        }

    def begin(self) -> None:
        for step in ("created", "in_progress"):
            self._event(step, response=self._response("in_progress"))

    def open(self, block: Block) -> None:
        self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))

    def more(self, block: Block, text: str) -> None:
        if block.kind != "call":
            part, step, _ = _STEPS[block.kind]
            if not block.told:
                self._event(f"{part}.added", **self._place(block), part=_part(block, ""))
            self._event(f"{step}.delta", **self._place(block), delta=text, **_no_logprobs(block))
        elif block.origin.kind == "function":
            self._event("function_call_arguments.delta", **self._place(block), delta=text)

    def close(self, block: Block) -> None:
        place, item = self._place(block), self._item(block, done=True)
        if block.kind != "call" and block.pieces:
            part, step, name = _STEPS[block.kind]
            self._event(f"{step}.done", **place, **{name: block.text}, **_no_logprobs(block))
            self._event(f"{part}.done", **place, part=_part(block, block.text))
        elif item["type"] == "function_call":
            self._event(
                "function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
            )
        elif item["type"] == "custom_tool_call":
            self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            self._event("custom_tool_call_input.done", **place, input=item["input"])
        self._event("output_item.done", output_index=block.index, item=item)

    def end(self) -> None:
        whole = self.whole()
        self._event(whole["status"], response=whole)

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._outcome.id}",
            "object": "response",
            "created_at": self._created,
            "model": self._outcome.model,
            "status": status,
            "error": None,
            "output": [],
            "store": False,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            **self._echoed,
        }

    def _item(self, block: Block, done: bool) -> Json:
        item = {"id": self._id(block), "status": "completed" if done else "in_progress"}
        text = block.text if done else ""
        parts = [_part(block, text)] if text and block.kind != "call" else []
        if block.kind == "thought":
            seal = {"encrypted_content": block.seal} if done else {}
            return {"type": "reasoning", "id": item["id"], "summary": parts, **seal}
        if block.kind != "call":
            return {"type": "message", **item, "role": "assistant", "content": parts}
        (name, namespace, kind), item["call_id"] = block.origin, block.id
        if done and not is_json(text):
            item["status"] = "incomplete"
        if kind == "tool_search":
            arguments = ToolUse("", "", text).parsed() or {}
            return {"type": "tool_search_call", **item, "execution": "client", "arguments": arguments}
        item |= {"name": name, **({"namespace": namespace} if namespace else {})}
        if kind == "custom":
            return {"type": "custom_tool_call", **item, "input": free_text_in(text)}
        return {"type": "function_call", **item, "arguments": text}

    def _id(self, block: Block) -> str:
        prefix = _ID_PREFIXES.get(block.tool.kind if block.tool else block.kind, "msg")
        return f"{prefix}_{self._outcome.id}{block.index:04x}"

    def _place(self, block: Block) -> Json:
        within = (
            {}
            if block.kind == "call"
            else {"summary_index" if block.kind == "thought" else "content_index": 0}
        )
        return {"item_id": self._id(block), "output_index": block.index, **within}

    def _event(self, step: str, **fields: Any) -> None:
        self._emit(sse.encode({"type": f"response.{step}", "sequence_number": next(self._numbers), **fields}))


def _part(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "output_text", "text": text, "annotations": []}
    return (
        {"type": "refusal", "refusal": text}
        if block.kind == "refusal"
        else {"type": "summary_text", "text": text}
    )


def _no_logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}
