"""The ways in which team A calls, and the provider that sends its large replies."""

import asyncio
import json
from collections import Counter

import httptools

from bench import ends, work
from bench.processes import ADMIN_KEY

KEY = "sk-heavy-0123456789abcdef"
CHAT = "/v1/chat/completions"
LARGE_REPLY_BYTES = 82_000_000
LONG_ANSWER_BYTES = 1_000_000
_PAUSE_SECONDS = 0.05


def post(path, body, key=KEY):
    encoded = json.dumps(body, separators=(",", ":")).encode()
    return head("POST", path, len(encoded), key) + encoded


def head(method, path, length=0, key=KEY):
    return (
        f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {key}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
    ).encode()


def admin_get(path):
    return head("GET", path, key=ADMIN_KEY)


class HeavyProvider(ends.Parsing):
    """Answers by the path's first part: with a huge reply, a long one, an endless stream or a plain one."""

    parser_type = httptools.HttpRequestParser
    _is_paused = False
    _is_streaming = False

    def on_url(self, url):
        self.path = url

    def on_message_complete(self):
        self.parts.clear()
        _, kind, rest = self.path.split(b"/", 2)
        if kind == b"endless":
            self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            self._is_streaming = True
            self._stream()
            return
        padding = {b"huge": LARGE_REPLY_BYTES, b"long": LONG_ANSWER_BYTES}.get(kind, 0)
        reply = work.REPLY_BY_PATH[b"/" + rest]
        body = reply.replace(b"Here is", b"word " * (padding // 5) + b"Here is", 1)
        self.transport.write(ends.whole_response(body))

    def _stream(self):
        if not self._is_paused and not self.transport.is_closing():
            self.transport.write(work.STREAM[0] * 500)
            asyncio.get_running_loop().call_soon(self._stream)

    def pause_writing(self):
        self._is_paused = True

    def resume_writing(self):
        self._is_paused = False
        if self._is_streaming:
            self._stream()


class HeavyTeam:
    """The ways in which A calls. `statuses` counts its answers, where 0 is a connection that was cut."""

    def __init__(self, port, admin_port):
        self.port = port
        self.admin_port = admin_port
        self.statuses = Counter()

    async def call_each(self, requests, port=None):
        """Sends requests one by one, to prepare a case. Each must succeed."""
        caller = await ends.connect(port or self.port)
        for request in requests:
            status, body = await caller.call(request)
            if status != 200:
                raise SystemExit(f"preparing failed: {status} {body[:300]}")
        caller.transport.close()

    async def repeat(self, request, connections, port=None, pause=_PAUSE_SECONDS):
        """Sends the request again on each connection as soon as it is answered. It need not be whole."""

        async def one_connection():
            caller = await ends.connect(port or self.port)
            while True:
                status, _ = await caller.call(request)
                self.statuses[status] += 1
                if pause:
                    await asyncio.sleep(pause)
                if not caller.keeps_alive or caller.transport.is_closing():
                    caller.transport.abort()
                    caller = await ends.connect(port or self.port)

        await asyncio.gather(*(one_connection() for _ in range(connections)))

    async def leave(self, data, connections):
        """Sends the bytes on each connection, and then neither sends nor reads."""
        writers = []
        for _ in range(connections):
            _, writer = await asyncio.open_connection("127.0.0.1", self.port)
            writer.transport.pause_reading()
            writer.write(data)
            writers.append(writer)
        await asyncio.Future()
