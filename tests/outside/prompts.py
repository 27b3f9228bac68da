"""A request's prompt as a provider's cache sees it."""

import json

from tests.support.strict.thinking import blocks


def turns(body):
    return body.get("messages") or body["input"]


def spoken(body):
    """Each turn that is not the model's own, as JSON."""
    own = {"assistant", "function_call", "custom_tool_call", "reasoning"}
    return [json.dumps(turn) for turn in turns(body) if own.isdisjoint({turn.get("role"), turn.get("type")})]


def pieces(dialect, body):
    """The prompt's parts in order, each as JSON with its keys as they were sent, and without cache marks."""
    tools = [tool for tool in body.get("tools", ()) if not tool.get("defer_loading")]
    if dialect == "messages":
        said = [{turn["role"]: block} for turn in turns(body) for block in blocks(turn["content"])]
        parts = [tools, blocks(body.get("system")), *said]
    else:
        parts = [tools, body.get("instructions"), *turns(body)]
    return [json.dumps(unmarked(part)) for part in parts]


def unmarked(value):
    if isinstance(value, dict):
        marks = ("cache_control", "prompt_cache_breakpoint")
        return {name: unmarked(each) for name, each in value.items() if name not in marks}
    return [unmarked(each) for each in value] if isinstance(value, list) else value


def first_change(earlier, later):
    """Where the pieces `later` stop beginning with the pieces `earlier`, or None."""
    for number, old in enumerate(earlier):
        new = later[number] if number < len(later) else ""
        if old != new:
            same = next((n for n, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), 0)
            shown = slice(max(same - 60, 0), same + 120)
            return f"piece {number} was {old[shown]!r}, and is {new[shown]!r}"
    return None
