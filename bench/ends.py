"""The provider and the load: as light as can be, since they share a core."""

import asyncio
import random
import time
from itertools import cycle

import httptools

from bench import work

_HEAD = (
    b"HTTP/1.1 200 OK\r\nDate: Tue, 15 Jan 2030 12:00:00 GMT\r\nServer: scripted\r\n"
    b"x-request-id: req_0123456789abcdef\r\nopenai-processing-ms: 412\r\nContent-Type: "
)
_WHOLE = {
    path: _HEAD + b"application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    for path, body in {b"/v1/chat/completions": work.REPLY, **work.OTHER_REPLIES}.items()
}
_NOT_FOUND = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"
_CHUNKS = {
    path: [b"%x\r\n%b\r\n" % (len(event), event) for event in events]
    for path, events in {b"/v1/chat/completions": work.STREAM, **work.OTHER_STREAMS}.items()
}
for chunks in _CHUNKS.values():
    chunks[0] = _HEAD + b"text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks[0]
    chunks[-1] += b"0\r\n\r\n"


class Parsing(asyncio.Protocol):
    parser_type: type

    def connection_made(self, transport):
        self.transport, self.parts = transport, []
        self.on_body = self.parts.append
        self.parser = self.parser_type(self)

    def data_received(self, data):
        self.parser.feed_data(data)


class Provider(Parsing):
    parser_type = httptools.HttpRequestParser

    gap_seconds = work.EVENT_GAP_SECONDS

    def on_url(self, url):
        self.path = url

    def on_message_complete(self):
        ends = b"".join(part if len(part) < 2_000 else part[:100] for part in self.parts)
        self.parts.clear()
        if b'"stream":true' in ends or b'"stream": true' in ends:
            self._send_from(0)
        else:
            self.transport.write(_WHOLE.get(self.path, _NOT_FOUND))

    def _send_from(self, index):
        if index < work.EVENTS and not self.transport.is_closing():
            self.transport.write(_CHUNKS[self.path][index])
            asyncio.get_running_loop().call_later(Provider.gap_seconds, self._send_from, index + 1)


class Caller(Parsing):
    parser_type = httptools.HttpResponseParser
    reply = answered_at = None

    async def call(self, request):
        self.reply = asyncio.get_running_loop().create_future()
        self.parts.clear()
        self.transport.write(request)
        return await self.reply

    def on_headers_complete(self):
        self.answered_at = time.perf_counter()

    def on_message_complete(self):
        self.reply.set_result((self.parser.get_status_code(), b"".join(self.parts)))

    def connection_lost(self, error):
        if self.reply is not None and not self.reply.done():
            self.reply.set_result((0, b"the connection was lost"))


async def load(port, job):
    async def one_connection(delay):
        await asyncio.sleep(delay)
        transport, caller = await asyncio.get_running_loop().create_connection(Caller, "127.0.0.1", port)
        for _ in range(job.calls_each):
            if not job.accepts(*(got := await caller.call(next(requests)))):
                raise SystemExit(f"{job.name}: a wrong reply: {got}"[:1_000])
        transport.close()

    Provider.gap_seconds = job.gap_seconds
    spread, requests = random.Random(0), job.others or cycle([job.request])
    async with asyncio.timeout(120):
        await asyncio.gather(
            *(one_connection(spread.uniform(0, job.spread_seconds)) for _ in range(job.connections))
        )


async def at_a_fixed_rate(port, jobs, a_second):
    """Sends one call of each job, however many are unanswered. Gives the seconds until each reply began."""

    async def one(job):
        caller = idle.pop() if idle else (await loop.create_connection(Caller, "127.0.0.1", port))[1]
        began = time.perf_counter()
        if not job.accepts(*(got := await caller.call(job.request))):
            raise SystemExit(f"{job.name}: a wrong reply: {got}"[:1_000])
        idle.append(caller)
        return caller.answered_at - began

    loop, calls = asyncio.get_running_loop(), []
    idle = [(await loop.create_connection(Caller, "127.0.0.1", port))[1] for _ in range(64)]
    first = time.perf_counter()
    for number, job in enumerate(jobs):
        await asyncio.sleep(first + number / a_second - time.perf_counter())
        calls.append(asyncio.create_task(one(job)))
    waits = await asyncio.gather(*calls)
    for caller in idle:
        caller.transport.close()
    return waits
