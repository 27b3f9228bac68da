"""A scripted model for hosted agents, which refuses what real providers refuse, and a client for turns."""

import json
from dataclasses import dataclass, field

from aiohttp import web

from tests.support import wire
from tests.support.gateway import KEY
from tests.support.provider import stream

SIGNATURE = "c2lnbmVk+/=="


@dataclass
class Heard:
    """A request in any dialect. `items` are (role, text), (`call`, id) and (`result`, id)."""

    instructions: str = ""
    tools: dict = field(default_factory=dict)
    items: list = field(default_factory=list)
    results: dict = field(default_factory=dict)
    signatures: list = field(default_factory=list)

    @property
    def last_results(self):
        ids = []
        for kind, value in reversed(self.items):
            if kind != "result":
                break
            ids.insert(0, value)
        return [self.results[each] for each in ids]

    def is_valid(self):
        """Each call is followed at once by its one result, in order."""
        waiting = []
        for kind, value in self.items:
            if kind == "call":
                waiting.append(value)
            elif (waiting.pop(0) if waiting else None) != (value if kind == "result" else None):
                return False
        return not waiting and self.items[0][0] == "user"


def heard(seen):
    asked, got = seen.json, Heard()
    got.instructions = asked.get("system") or asked.get("instructions") or ""
    for tool in asked.get("tools", ()):
        tool = tool.get("function", tool)
        got.tools[tool["name"]] = tool.get("parameters") or tool["input_schema"]

    def result(call_id, text):
        got.items.append(("result", call_id))
        got.results[call_id] = text

    for item in asked.get("messages") or asked["input"]:
        got.signatures += [item[name] for name in ("encrypted_content", "reasoning_content") if name in item]
        role, content = item.get("role"), item.get("content")
        if role in ("system", "developer"):
            got.instructions = content
        elif role == "tool" or item.get("type") == "function_call_output":
            result(item.get("tool_call_id") or item["call_id"], item.get("output", content))
        elif item.get("type") == "function_call":
            got.items.append(("call", item["call_id"]))
        elif role:
            for block in [{"type": "text", "text": content}] if isinstance(content, str) else content or ():
                if "text" in block:
                    got.items.append((role, block["text"]))
                elif block["type"] == "tool_use":
                    got.items.append(("call", block["id"]))
                elif block["type"] == "tool_result":
                    said = block["content"]
                    result(block["tool_use_id"], f"Error: {said}" if block.get("is_error") else said)
                elif block["type"] == "thinking":
                    got.signatures.append(block["signature"])
            got.items += [("call", call["id"]) for call in item.get("tool_calls") or ()]
    return got


def says(text="", *calls, thinks=False, counts=wire.USUAL, cut_off=False):
    """Each call is a name and its arguments. If `text` is a function, it is given what was `heard`."""

    async def action(request, seen):
        if not (got := heard(seen)).is_valid():
            return web.json_response({"error": {"message": f"not a valid history: {got.items}"}}, status=400)
        uses = [
            (
                f"call_{seen.number}_{place}",
                name,
                arguments if isinstance(arguments, str) else json.dumps(arguments),
            )
            for place, (name, arguments) in enumerate(calls)
        ]
        build = {"chat": _chat, "responses": _responses, "messages": _messages}[seen.dialect]
        usage = wire.usage(seen.dialect, counts)
        whole, events = build(text(got) if callable(text) else text, uses, thinks, usage, cut_off)
        if not seen.json.get("stream"):
            return web.json_response(whole)
        named = seen.dialect != "chat"
        return await stream(
            *(wire.event(each, named) for each in events), b"" if named else b"data: [DONE]\n\n"
        )(request, seen)

    return action


def calls(*each, **options):
    return says("", *each, **options)


def _halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]] if text else []


def _chat(text, uses, thinks, usage, cut_off):
    tool_calls = [
        {"id": id, "type": "function", "function": {"name": n, "arguments": a}} for id, n, a in uses
    ]
    message = {"role": "assistant", "content": text or None, "tool_calls": tool_calls or None}
    finish = "length" if cut_off else "tool_calls" if uses else "stop"
    deltas = [{"reasoning_content": half} for half in _halves(SIGNATURE * thinks)]
    deltas += [{"content": half} for half in _halves(text)]
    for index, (id, name, arguments) in enumerate(uses):
        deltas.append(
            {"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": ""}}]}
        )
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": half}}]} for half in _halves(arguments)
        ]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        {"choices": [], "usage": usage},
    ]
    message |= {"reasoning_content": SIGNATURE} if thinks else {}
    return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}, events


def _responses(text, uses, thinks, usage, cut_off):
    summary = [{"type": "summary_text", "text": "Hmm."}]
    items = [{"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SIGNATURE}] * thinks
    events = [{"type": "response.reasoning_summary_text.delta", "delta": "Hmm."}] * thinks
    if text:
        said = [{"type": "output_text", "text": text, "annotations": []}]
        items.append(
            {"type": "message", "id": "msg_1", "role": "assistant", "content": said, "phase": "commentary"}
        )
        events += [{"type": "response.output_text.delta", "delta": half} for half in _halves(text)]
    items += [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": n, "arguments": a}
        for id, n, a in uses
    ]
    whole = {"id": "resp_1", "output": items, "usage": usage}
    whole["incomplete_details"] = {"reason": "max_output_tokens"} if cut_off else None
    events += [{"type": "response.output_item.done", "item": item} for item in items]
    return whole, [
        *events,
        {"type": "response.incomplete" if cut_off else "response.completed", "response": whole},
    ]


def _messages(text, uses, thinks, usage, cut_off):
    parts = []
    if thinks:
        deltas = [
            {"type": "thinking_delta", "thinking": "Hmm."},
            {"type": "signature_delta", "signature": SIGNATURE},
        ]
        block = {"type": "thinking", "thinking": "Hmm.", "signature": SIGNATURE}
        parts += [
            (block, {"thinking": "", "signature": ""}, deltas),
            ({"type": "redacted_thinking", "data": "x"}, {}, []),
        ]
    if text:
        deltas = [{"type": "text_delta", "text": half} for half in _halves(text)]
        parts.append(({"type": "text", "text": text}, {"text": ""}, deltas))
    for id, name, arguments in uses:
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(arguments)]
        given = json.loads(arguments) if arguments.endswith(("}", "]")) else arguments
        parts.append(({"type": "tool_use", "id": id, "name": name, "input": given}, {"input": {}}, deltas))
    stop = {"stop_reason": "max_tokens" if cut_off else "tool_use" if uses else "end_turn"}
    events = [{"type": "message_start", "message": {"content": [], "usage": usage}}]
    for index, (block, empty, deltas) in enumerate(parts):
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
    return {"content": [block for block, _, _ in parts], "usage": usage, **stop}, events


def hosting(tools=None, team=None, others=None, **agent):
    """Config for the agent `helper`, which both teams may use."""
    tools = {
        name: {"python": f"tests.support.toys:{name}"} | options for name, options in (tools or {}).items()
    }
    tools = {name: {k: v for k, v in each.items() if v is not None} for name, each in tools.items()}
    teams = {
        "a": {"agents": ["*"], "keys": {"k": {"secret": KEY}}, **(team or {})},
        "b": {"agents": ["helper"], "keys": {"k": {"secret": "team-b-secret"}}},
    }
    agents = {"helper": {"model": "m", "tools": list(tools), **agent}, **(others or {})}
    return {"tools": tools, "agents": agents, "teams": teams}


async def turn(gateway, text="Hi", *, agent="helper", key=KEY, **fields):
    """The result. Streamed, it also has the `events` before it."""
    return result_of(await gateway.send(f"/v1/agents/{agent}/turns", {"input": text, **fields}, key=key))


async def resume(gateway, session, **fields):
    return result_of(await gateway.send(f"/v1/sessions/{session}/resume", fields))


def result_of(response):
    assert response.status == 200, response.body
    if response.headers["content-type"] != "text/event-stream":
        return response.json
    events = []
    for name, data in (each.split("\n") for each in response.body.decode().strip().split("\n\n")):
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    assert [event["type"] == "result" for event in events] == [False] * (len(events) - 1) + [True]
    return events.pop() | {"events": events}


async def session(gateway, name):
    return (await gateway.send(f"/v1/sessions/{name}")).json
