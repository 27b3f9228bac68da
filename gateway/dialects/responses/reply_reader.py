"""Reads a reply in Responses, whole or in events.

An item is stated up to three times: in deltas, in its own last event, and in the stream's last. Each
statement adds only what the earlier ones have not brought. A whole reply has only the third.
"""

from typing import Any, NamedTuple

from gateway.dialects.common.json_values import PARAGRAPH, Json, as_text, other_fields
from gateway.dialects.common.reasoning_envelope import Signature
from gateway.dialects.common.reply import Block, BlockKind, ModelReply
from gateway.dialects.common.reply_reader import ReplyReader
from middleware.messages import Opaque, Part, Reasoning, Text, ToolUse

_KIND_OF_DELTA: dict[Any, BlockKind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "refusal",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "call",
}
_FAILED = ("failed", "cancelled")
_NOT_OVER = ("queued", "in_progress")


class _DoneItem(NamedTuple):
    """An item that has had its own last event."""

    id: Any
    output_index: Any
    part: Part


class ResponsesReplyReader(ReplyReader):
    """Each output item becomes one block of the reply; a message becomes a text and a refusal."""

    dialect = "responses"

    def __init__(self, reply: ModelReply, choices: int = 1) -> None:
        super().__init__(reply, choices)
        self._open_blocks: dict[tuple[Any, BlockKind], Block] = {}
        """By place and kind. An item's place is its `output_index`, or where that is left out, its id."""
        self._done: list[_DoneItem] = []
        self._final_parts: list[Part] = []

    def _event(self, event: Json) -> None:
        event_type = event.get("type")
        place = event.get("output_index", event.get("item_id"))
        kind = _KIND_OF_DELTA.get(event_type)
        if kind is not None:
            delta = event["delta"]
            if delta:
                self._reply.add(self._block_at(place, kind), delta)
        elif event_type == "response.reasoning_summary_part.added":
            if (place, "reasoning") in self._open_blocks:
                self._reply.add(self._open_blocks[place, "reasoning"], PARAGRAPH)
        elif event_type == "response.output_item.added":
            self._announce_item(place, event["item"])
        elif event_type == "response.output_item.done":
            item = event["item"]
            part = self._finish_item(place, item)
            self._done.append(_DoneItem(item.get("id"), event.get("output_index"), part))
        elif event_type == "response.created":
            self._read_summary(event["response"])
        elif event_type in ("response.completed", "response.incomplete"):
            response = event["response"]
            self._read_ending(response, cut_off=event_type == "response.incomplete")
            if not self._failed:
                self._read_output(response.get("output") or [])
                self._keep_unlisted_items()

    def _whole(self, body: Json) -> None:
        self._read_ending(body, cut_off=False)
        if body.get("status") in _NOT_OVER:
            self._failed = True
        if not self._failed:
            self._read_output(body["output"])

    def _read_ending(self, response: Json, cut_off: bool) -> None:
        self._complete = True
        self._read_summary(response)
        if response.get("status") in _FAILED:
            self._failed = True
        reason = (response.get("incomplete_details") or {}).get("reason")
        if cut_off or reason or response.get("status") == "incomplete":
            self._reply.finish = "max_tokens"  # Unless the reason says more.
            self._read_reason(reason)

    def _read_output(self, items: list[Json]) -> None:
        """Reads the final list of items, if it has any that had no last event of their own.

        Otherwise those events stand: only they are promised to have all of an item's encrypted reasoning.
        """
        if len(items) <= len(self._done):
            self._final_parts = [done.part for done in self._done]
            return
        done_parts = self._done_parts_by_index(items)
        self._final_parts = []
        for index, item in enumerate(items):
            part = done_parts[index] if index in done_parts else self._finish_item(index, item)
            self._final_parts.append(part)

    def _keep_unlisted_items(self) -> None:
        """Keeps the texts and calls that had no last event, and are not in the final list."""
        texts = {part.text for part in self._final_parts if isinstance(part, Text)}
        call_ids = {part.id for part in self._final_parts if isinstance(part, ToolUse)}
        for (place, kind), block in self._open_blocks.items():
            index = place if isinstance(place, int) else 0
            if kind == "text" and block.text not in texts:
                self._final_parts.insert(index, Text(block.text))
            elif kind == "call" and block.call_id not in call_ids:
                self._final_parts.insert(index, ToolUse(block.call_id, block.tool_name, block.text))

    def _done_parts_by_index(self, items: list[Json]) -> dict[int, Part]:
        """Finds each item that is done in the final list: by its id, else its index, else its turn."""
        index_of_id = {item["id"]: index for index, item in enumerate(items) if item.get("id")}
        parts = {}
        for turn, done in enumerate(self._done):
            if done.id in index_of_id:
                parts[index_of_id[done.id]] = done.part
            elif done.output_index is not None:
                parts[done.output_index] = done.part
            else:
                parts[turn] = done.part
        return parts

    def _announce_item(self, place: Any, item: Json) -> None:
        if item["type"] != "function_call":
            return
        if place is None:
            place = item.get("id") or item.get("call_id")
        self._block_at(place, "call").name_call(as_text(item.get("call_id")), as_text(item.get("name")))

    def _finish_item(self, place: Any, item: Json) -> Part:
        """Ends an item's blocks, and returns the item as a session stores it."""
        places = (place, item.get("id"), item.get("call_id"), None)
        if item["type"] == "message":
            content = item["content"]
            self._finish_block(places, "text", "".join(as_text(part.get("text")) for part in content))
            self._finish_block(places, "refusal", "".join(as_text(part.get("refusal")) for part in content))
            text = "".join(as_text(part.get("text") or part.get("refusal")) for part in content)
            return Text(text, other_fields(item, "type", "role", "content"))
        if item["type"] == "function_call":
            call = ToolUse(
                id=as_text(item.get("call_id")),
                name=as_text(item.get("name")),
                arguments=as_text(item.get("arguments")),
                extra=other_fields(item, "type", "call_id", "name", "arguments"),
            )
            self._finish_block(places, "call", call.arguments).name_call(call.id, call.name)
            return call
        if item["type"] == "reasoning":
            shown = item.get("summary") or item.get("content") or ()
            text = PARAGRAPH.join(as_text(part.get("text")) for part in shown)
            block = self._finish_block(places, "reasoning", text)
            block.signature = Signature("encrypted", as_text(item.get("encrypted_content")))
            return Reasoning(text, item)
        return Opaque(item)

    def _finish_block(self, places: tuple[Any, ...], kind: BlockKind, text: str) -> Block:
        """Ends the block at the first of `places` that has one, with what its deltas have not brought."""
        for place in places:
            block = self._open_blocks.pop((place, kind), None)
            if block is not None:
                break
        else:
            block = self._reply.open(Block(kind))
        so_far = block.text
        if text.startswith(so_far):
            self._reply.add(block, text[len(so_far) :])
        block.ended = True
        return block

    def _block_at(self, place: Any, kind: BlockKind) -> Block:
        block = self._open_blocks.get((place, kind))
        if block is None:
            block = self._reply.open(Block(kind))
            self._open_blocks[place, kind] = block
        return block

    def _parts(self) -> list[Part]:
        return self._final_parts
