"""A provider on a real socket that does as a test tells it, and remembers what it was sent."""

import asyncio
import json
import sys
from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web

from tests.support import wire

DROP = object()
"""A step that cuts the connection."""
HANG = object()


@dataclass
class Seen:
    method: str
    target: str
    headers: object
    body: bytes
    number: int
    hung_up: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def dialect(self):
        return next(dialect for dialect, path in wire.PATHS.items() if self.target.startswith(path))


class Provider:
    def __init__(self):
        self.seen = []
        self.script = deque()
        self.otherwise = answer()
        self.active = self.most_active = 0

    def will(self, *actions):
        self.script.extend(actions)

    @asynccontextmanager
    async def running(self, ssl=None, port=0):
        roomy = {"max_field_size": 65536, "max_headers": 256}
        server = web.Server(self._handle, handler_cancellation=True, access_log=None, **roomy)
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=ssl, backlog=1024).start()
        self.port = runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}/v1"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _handle(self, request):
        body = await request.content.read()
        seen = Seen(request.method, request.raw_path, request.headers, body, len(self.seen) + 1)
        self.seen.append(seen)
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        try:
            return await (self.script.popleft() if self.script else self.otherwise)(request, seen)
        except (asyncio.CancelledError, ConnectionError):
            seen.hung_up.set()
            raise
        finally:
            self.active -= 1


def answer(counts=wire.USUAL, *, after=None, **options):
    """A good reply in the request's own dialect; `after` is an event to wait for first."""

    async def action(request, seen):
        if after is not None:
            await after.wait()
        asked, named = seen.json, {"name": str(seen.number), **options}
        if not asked.get("stream"):
            return web.json_response(wire.whole(seen.dialect, counts, **named))
        with_usage = bool((asked.get("stream_options") or {}).get("include_usage"))
        return await stream(*wire.events(seen.dialect, counts, with_usage=with_usage, **named))(request, seen)

    return action


def reply(body=b"{}", status=200, headers=()):
    async def action(request, seen):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        response = web.Response(body=data, status=status, headers=headers)
        response.headers["content-type"] = dict(headers).get("content-type", "application/json")
        return response

    return action


def stream(*steps, content_type="text/event-stream"):
    """Each step is bytes to send, an event to wait for, DROP or HANG."""

    async def action(request, seen):
        response = web.StreamResponse(headers={"content-type": content_type})
        await response.prepare(request)
        for step in steps:
            if isinstance(step, bytes):
                await response.write(step)
                await asyncio.sleep(0)
            elif step is DROP:
                request.transport.close()
                await hang(request, seen)
            else:
                await (hang(request, seen) if step is HANG else step.wait())
        return response

    return action


async def hang(request, seen):
    await asyncio.Event().wait()


async def drop(request, seen):
    request.transport.abort()
    await hang(request, seen)


async def serve(port):
    """In a process of its own, which a test can kill."""
    async with Provider().running(port=port):
        print("ready", flush=True)
        await asyncio.sleep(60)


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
