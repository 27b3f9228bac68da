"""Reads the two kinds of message that make up most of an agent's history: calls, and their results.

It is only a faster way to what `ChatRequestReader` makes of them. It declines a message that has anything
to mark, to drop or to report.
"""

from gateway.dialects.common.json_values import SHAPE_ERRORS, Json
from gateway.dialects.common.toolset import Toolset
from middleware.messages import Part, Text, ToolResult, ToolUse

_has_only_an_assistants_fields = frozenset(("role", "content", "tool_calls")).issuperset
_has_only_a_calls_fields = frozenset(("id", "type", "index", "function")).issuperset


def plain_parts(message: Json, tools: Toolset) -> tuple[Part, ...]:
    """Returns the parts of a plain message, or none to decline."""
    try:
        role = message["role"]
        content = message.get("content")
        if role == "tool" and len(message) == 3:
            call_id = message["tool_call_id"]
            return (ToolResult(call_id, content),) if type(call_id) is str and type(content) is str else ()
        if role != "assistant" or not _has_only_an_assistants_fields(message):
            return ()
        if content is not None and type(content) is not str:
            return ()
        parts: list[Part] = [Text(content)] if content else []
        for call in message.get("tool_calls") or ():
            call_id = call["id"]
            function = call["function"]
            arguments = function["arguments"]
            if type(call_id) is not str or type(arguments) is not str or not _has_only_a_calls_fields(call):
                return ()
            parts.append(ToolUse(call_id, tools.name_of(function["name"]), arguments))
        return tuple(parts)
    except SHAPE_ERRORS:
        return ()
