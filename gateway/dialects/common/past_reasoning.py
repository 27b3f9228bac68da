"""Takes all reasoning out of a history, in any conversation dialect."""

from gateway.dialects.common.json_values import SHAPE_ERRORS, Json, decode, encode

_BLOCKS = ("thinking", "redacted_thinking")
_CHAT_FIELDS = ("reasoning_details", "reasoning_content", "reasoning", "thinking_blocks")
_LED_TO_BY_REASONING = ("message", "function_call", "custom_tool_call")


def without_reasoning(history: bytes) -> bytes | None:
    """Returns None if the history has none, or can't be read."""
    try:
        items = decode(b'{"items":%b}' % history)["items"]
        kept = list(filter(None, map(_cleared, items)))
        return None if kept == items else encode(list(map(_without_id, kept)))
    except SHAPE_ERRORS:
        return None


def _cleared(item: Json) -> Json | None:
    """Returns None if nothing else is left."""
    if item.get("type") == "reasoning":
        return None
    if item.get("role") != "assistant":
        return item
    cleared = {name: value for name, value in item.items() if name not in _CHAT_FIELDS}
    content = item.get("content")
    if not content or not isinstance(content, list):
        return cleared
    cleared["content"] = [block for block in content if block.get("type") not in _BLOCKS]
    return cleared if cleared["content"] or item.get("tool_calls") else None


def _without_id(item: Json) -> Json:
    """By an item's id, OpenAI would know that the reasoning before it is missing, and refuse that."""
    if item.get("type") not in _LED_TO_BY_REASONING:
        return item
    return {name: value for name, value in item.items() if name != "id"}
