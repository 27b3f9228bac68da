"""What an exchange says and used, read without the gateway's code so that each checks the other."""

import json
import re
from dataclasses import dataclass, field

from tests.replay.exchanges import json_object
from tests.support.wire import Counts

_ENDINGS = {
    "end": ("stop", "tool_calls", "end_turn", "tool_use", "stop_sequence", "completed", "complete"),
    "cut off": ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "pause_turn"),
    "refused": ("content_filter", "refusal"),
}
_TEXT_HOLDERS = ("message", "text", "input_text", "output_text", "tool_result", "function_call_output")


@dataclass
class Said:
    """`ending` is "end", "cut off", "refused" or "error". A call is a name and its arguments."""

    ending: str
    text: str = ""
    calls: list = field(default_factory=list)


def events_in(text):
    lines = (line.removeprefix("data:") for line in re.split(r"\r?\n", text) if line.startswith("data:"))
    return [event for event in map(json_object, lines) if event is not None]


def recorded_reply(exchange):
    """The reply as it would be if it were not streamed. It has an `error` if the provider gave one."""
    if not exchange.streamed:
        return json_object(exchange.body) or {}
    events = events_in(exchange.body)
    join = {"chat": _joined_chat, "responses": _joined_responses, "messages": _joined_messages}
    errors = [
        each.get("error") or each for each in events if each.get("error") or each.get("type") == "error"
    ]
    return join[exchange.dialect](events) | ({"error": errors[0]} if errors else {})


def said_in(dialect, reply):
    if reply.get("error"):
        return Said("error")
    return {"chat": _said_in_chat, "responses": _said_in_responses, "messages": _said_in_messages}[dialect](
        reply
    )


def counts_in(dialect, reply):
    """None if the reply has no count of its prompt."""
    usage = usage_in(reply)
    if dialect == "messages":
        steps = usage.get("iterations") or [usage]
        names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        counts = Counts(*(sum(step.get(name) or 0 for step in steps) for name in names))
        return counts if counts.fresh + counts.read + counts.written else None
    given, made = ("input", "output") if dialect == "responses" else ("prompt", "completion")
    prompt = usage.get(f"{given}_tokens")
    if not prompt:
        return None
    details = usage.get(f"{given}_tokens_details") or {}
    read = (
        details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("num_cached_tokens")
    )
    # OpenRouter counts a prompt that Gemini caches and reads in one call under both names.
    written = min(details.get("cache_write_tokens") or 0, prompt - (read or 0))
    # Gemini counts its thinking only in the total.
    output = max(usage.get(f"{made}_tokens") or 0, (usage.get("total_tokens") or 0) - prompt)
    return Counts(prompt - (read or 0) - written, output, read or 0, written)


def texts_in(value):
    """The texts of a request's system prompt, messages and tool results, in any dialect."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from texts_in(each)
    elif isinstance(value, dict) and value.get("type", "message") in _TEXT_HOLDERS:
        for name in ("system", "instructions", "messages", "input", "content", "output", "text"):
            yield from texts_in(value.get(name))


def usage_in(reply):
    holders = [reply, reply.get("x_groq") or {}, *(reply.get("choices") or ())]
    return next((each["usage"] for each in holders if each.get("usage")), {})


def _ending(reason):
    return next((ending for ending, reasons in _ENDINGS.items() if reason in reasons), "error")


def _arguments(text):
    if not isinstance(text, str):
        return text or {}
    try:
        return json.loads(text or "{}")
    except ValueError:
        return text


def _text(content):
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") in ("text", "output_text"))
    return content or ""


def _said_in_chat(reply):
    if not reply.get("choices"):
        return Said("error")
    choice = reply["choices"][0]
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(each["name"], _arguments(each.get("arguments"))) for each in functions]
    ending = "refused" if message.get("refusal") else _ending(choice.get("finish_reason") or "stop")
    return Said(ending, _text(message.get("content")) + (message.get("refusal") or ""), calls)


def _said_in_messages(reply):
    blocks = reply.get("content") or []
    calls = [(block["name"], _arguments(block["input"])) for block in blocks if block["type"] == "tool_use"]
    return Said(_ending(reply.get("stop_reason")), _text(blocks), calls)


def _said_in_responses(reply):
    said = Said(_ending((reply.get("incomplete_details") or {}).get("reason") or reply.get("status")))
    for item in reply.get("output") or ():
        if item["type"] == "function_call":
            said.calls.append((item["name"], _arguments(item["arguments"])))
        if item["type"] == "message":
            refusal = "".join(part.get("refusal") or "" for part in item["content"])
            said.text += _text(item["content"]) + refusal
            said.ending = "refused" if refusal else said.ending
    return said


def _joined_chat(events):
    message = {"content": "", "refusal": ""}
    calls = {}
    reason = None
    for choice in (choice for event in events for choice in event.get("choices") or ()):
        delta = choice.get("delta") or {}
        reason = choice.get("finish_reason") or reason
        for name in message:
            message[name] += _text(delta.get(name))
        for call in delta.get("tool_calls") or ():
            joined = calls.setdefault(call.get("index", call.get("id")), {"name": "", "arguments": ""})
            joined["name"] = joined["name"] or call["function"].get("name")
            joined["arguments"] += call["function"].get("arguments") or ""
    usage = next(filter(None, map(usage_in, reversed(events))), {})
    message["tool_calls"] = [{"function": each} for each in calls.values()]
    reason = reason or ("stop" if usage else "error")
    return {"choices": [{"message": message, "finish_reason": reason}], "usage": usage}


def _joined_responses(events):
    last = next((event["response"] for event in reversed(events) if "response" in event), {})
    done = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
    return last | {"output": last.get("output") or done}


def _joined_messages(events):
    reply = {"usage": {}}
    blocks = {}
    for event in events:
        delta = event.get("delta") or {}
        usage = event.get("message", event).get("usage") or {}
        reply["usage"] |= {name: count for name, count in usage.items() if count is not None}
        if event.get("type") == "message_delta":
            reply |= delta
        if event.get("type") == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        if delta.get("type") == "text_delta":
            blocks[event["index"]]["text"] += delta["text"]
        if delta.get("partial_json"):
            blocks[event["index"]]["input"] = (blocks[event["index"]]["input"] or "") + delta["partial_json"]
    return reply | {"content": list(blocks.values())}
