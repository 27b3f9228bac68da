"""The provider and the load: as light as can be, since they share a core."""

import asyncio
import random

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
_CHUNKS = [b"%x\r\n%b\r\n" % (len(event), event) for event in work.STREAM]
_CHUNKS[0] = _HEAD + b"text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n" + _CHUNKS[0]
_CHUNKS[-1] += b"0\r\n\r\n"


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

    def on_url(self, url):
        self.path = url

    def on_message_complete(self):
        streamed = b'"stream":true' in b"".join(part[:100] for part in self.parts)
        self.parts.clear()
        if streamed:
            self._send_from(0)
        else:
            self.transport.write(_WHOLE[self.path])

    def _send_from(self, index):
        if index < len(_CHUNKS) and not self.transport.is_closing():
            self.transport.write(_CHUNKS[index])
            asyncio.get_running_loop().call_later(work.EVENT_GAP_SECONDS, self._send_from, index + 1)


class Caller(Parsing):
    parser_type = httptools.HttpResponseParser
    reply = None

    async def call(self, request):
        self.reply = asyncio.get_running_loop().create_future()
        self.parts.clear()
        self.transport.write(request)
        return await self.reply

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
            status, body = got = await caller.call(job.request)
            if status != 200 or not (body == job.reply if job.exact else job.reply in body):
                raise SystemExit(f"{job.name}: a wrong reply: {got}")
        transport.close()

    spread = random.Random(0)
    async with asyncio.timeout(120):
        await asyncio.gather(
            *(one_connection(spread.uniform(0, job.spread_seconds)) for _ in range(job.connections))
        )
