"""The requests and replies that the benchmark sends."""

import argparse
import inspect
import json
from dataclasses import dataclass

KEY = "sk-bench-0123456789abcdef"
EVENTS, EVENT_GAP_SECONDS = 100, 0.02

# What the openai SDK sends, since every header costs a proxy something.
_HEADERS = (
    "Host: 127.0.0.1\r\nAccept-Encoding: gzip, deflate\r\nConnection: keep-alive\r\n"
    "Accept: application/json\r\n"
    f"Content-Type: application/json\r\nUser-Agent: AsyncOpenAI/Python\r\nAuthorization: Bearer {KEY}\r\n"
    "X-Stainless-Lang: python\r\nX-Stainless-OS: Linux\r\nX-Stainless-Arch: x64\r\n"
    "X-Stainless-Runtime: CPython\r\nx-stainless-retry-count: 0\r\n"
)
CODE = inspect.getsource(argparse)  # has an escape every 40 bytes, which slows a JSON parser
PROSE = "The report for this quarter lists each order, who placed it, and when it was sent. " * 1000
_USAGE = {"prompt_tokens": 60, "completion_tokens": 100, "total_tokens": 160}
_USAGE["prompt_tokens_details"] = {"cached_tokens": 0}
_HEAD = {"id": "chatcmpl-0123456789abcdef", "created": 1_800_000_000, "model": "model-1"}


def _encode(value):
    return json.dumps(value, separators=(",", ":")).encode()


def request(size, messages=(), **fields):
    """The last message is padded to make the body exactly `size` bytes."""
    last = {"role": "user", "content": ""}
    body = {"model": "fast", "max_tokens": 200, **fields, "messages": [*messages, last]}
    last["content"] = ("Please go on. " * size)[: size - len(_encode(body))]
    assert len(_encode(body)) == size
    return (
        f"POST /v1/chat/completions HTTP/1.1\r\n{_HEADERS}Content-Length: {size}\r\n\r\n".encode()
        + _encode(body)
    )


def edited(sent, edit=lambda body: body, path="", headers="", key=KEY):
    """The same request, for a proxy that wants another model's name, path, key or header."""
    body = edit(sent.partition(b"\r\n\r\n")[2])
    lines = f"{_HEADERS.replace(KEY, key)}{headers}Content-Length: {len(body)}"
    return f"POST {path or '/v1/chat/completions'} HTTP/1.1\r\n{lines}\r\n\r\n".encode() + body


def agent_history(text, steps=40):
    for step in range(steps):
        function = {"name": "read_file", "arguments": json.dumps({"path": f"src/module_{step}.py"})}
        yield {
            "role": "assistant",
            "tool_calls": [{"id": f"call_{step}", "type": "function", "function": function}],
        }
        yield {"role": "tool", "tool_call_id": f"call_{step}", "content": text[step % 40 * 2000 :][:2000]}


def _chunk(choices, **fields):
    return b"data: %b\n\n" % _encode(
        _HEAD | {"object": "chat.completion.chunk", "choices": choices, **fields}
    )


_TOOL = {"name": "read_file", "description": "Reads a file. " * 40, "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": _TOOL | {"name": f"read_file{n or ''}"}} for n in range(12)]
_MESSAGE = {"role": "assistant", "content": "Here is the answer. " * 20}
REPLY = _encode(
    _HEAD
    | {"object": "chat.completion", "choices": [{"index": 0, "message": _MESSAGE, "finish_reason": "stop"}]}
    | {"usage": _USAGE}
)
_TEXT = _MESSAGE["content"]
_COUNTS = {"input_tokens": 60, "output_tokens": 100}
OTHER_REPLIES = {
    b"/v1/messages": _encode(
        {"id": "msg_1", "type": "message", "content": [{"type": "text", "text": _TEXT}], "usage": _COUNTS}
    ),
    b"/v1/responses": _encode(
        {
            "output": [{"type": "message", "content": [{"type": "output_text", "text": _TEXT}]}],
            "usage": _COUNTS,
        }
    ),
}
STREAM = [
    *[_chunk([{"index": 0, "delta": {"content": " word"}, "finish_reason": None}], usage=None)]
    * (EVENTS - 3),
    _chunk([{"index": 0, "delta": {}, "finish_reason": "stop"}], usage=None),
    _chunk([], usage=_USAGE),
    b"data: [DONE]\n\n",
]
_SAID = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "delta": " word", "sequence_number": 1}
OTHER_STREAMS = {
    path: [b"event: %b\ndata: %b\n\n" % (each["type"].encode(), _encode(each)) for each in events]
    for path, events in {
        b"/v1/messages": [
            {"type": "message_start", "message": {"content": [], "usage": _COUNTS}},
            *[{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": " word"}}]
            * (EVENTS - 3),
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": _COUNTS},
            {"type": "message_stop"},
        ],
        b"/v1/responses": [
            *(
                {"type": f"response.{step}", "response": {"output": []}}
                for step in ("created", "in_progress")
            ),
            *[{"type": "response.output_text.delta", **_SAID}] * (EVENTS - 3),
            {"type": "response.completed", "response": {"output": [], "usage": _COUNTS}},
        ],
    }.items()
}


@dataclass(frozen=True)
class Work:
    name: str
    request: bytes
    reply: bytes
    connections: int
    calls_each: int
    rounds: int = 61
    """Many short ones, since a shared machine's speed changes from second to second."""
    units_a_call: int = 1
    spread_seconds: float = 0
    gap_seconds: float = EVENT_GAP_SECONDS
    exact: bool = True
    """Or else a reply need only have all of the provider's words."""
    others: object = None
    """An iterator of requests, to send in place of `request`."""

    def accepts(self, status, body):
        if self.exact:
            return (status, body) == (200, self.reply)
        said = body.count(b'" word"') == EVENTS - 3 if self.units_a_call > 1 else _TEXT.encode() in body
        return status == 200 and said

    @property
    def calls(self):
        return self.connections * self.calls_each


WORKS = (
    Work("275 B request", request(275), REPLY, connections=32, calls_each=30),
    *(
        Work(name, request(100_000, agent_history(text), tools=TOOLS), REPLY, connections=32, calls_each=30)
        for name, text in (("100 KB, prose", PROSE), ("100 KB, code", CODE))
    ),
    Work(
        "stream event",
        request(275, stream=True, stream_options={"include_usage": True}),
        b"".join(STREAM),
        connections=200,
        calls_each=1,
        rounds=9,
        units_a_call=EVENTS,
        spread_seconds=EVENT_GAP_SECONDS,
    ),
)
