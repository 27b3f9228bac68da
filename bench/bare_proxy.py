"""The yardstick: aiohttp's low-level server and its client on uvloop, with no gateway logic at all.

It runs as a script, with the provider's URL as its argument, and prints its own URL to stderr.
"""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web

_HOP_BY_HOP = {"host", "connection", "content-length", "transfer-encoding"}


def _end_to_end(headers):
    return [(name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP]


async def main(upstream):
    async def handle(request):
        body = await request.content.read()
        async with client.post(
            upstream + request.raw_path, data=body, headers=_end_to_end(request.headers)
        ) as reply:
            headers = _end_to_end(reply.headers)
            if reply.content_length is not None:
                return web.Response(status=reply.status, headers=headers, body=await reply.read())
            response = web.StreamResponse(status=reply.status, headers=headers)
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
            return response

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
    ) as client:
        server = await asyncio.get_running_loop().create_server(
            web.Server(handle, access_log=None), "127.0.0.1", 0, backlog=1024
        )
        _, port = server.sockets[0].getsockname()
        print(f"serving on http://127.0.0.1:{port}", file=sys.stderr, flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
