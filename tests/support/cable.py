"""A relay between a store and its Redis, which loses, repeats and delays what it carries."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit


class Cable:
    def __init__(self, url):
        self._target = urlsplit(url)
        self._writers = set()
        self._cut = False
        self.delay = 0
        self.lose = None
        """`request` or `reply`: of the next batch."""
        self.batches = []

    @asynccontextmanager
    async def running(self):
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = self._target._replace(netloc=f"127.0.0.1:{server.sockets[0].getsockname()[1]}").geturl()
        try:
            yield self
        finally:
            self.cut()
            server.close()

    def cut(self):
        self._cut = True
        for writer in self._writers:
            writer.transport.abort()

    def mend(self):
        self._cut = False

    async def repeat(self, batch):
        """As when a request that was given up on arrives late."""
        reader, writer = await asyncio.open_connection(self._target.hostname, self._target.port)
        writer.write(batch)
        await reader.readline()
        writer.close()

    async def _serve(self, reader, writer):
        from_redis, to_redis = await asyncio.open_connection(self._target.hostname, self._target.port)
        self._writers |= {writer, to_redis}
        deaf = False

        async def replies():
            with suppress(ConnectionError):
                while (data := await from_redis.read(2**20)) and not deaf:
                    await asyncio.sleep(self.delay)
                    writer.write(data)
            writer.transport.abort()

        answering = asyncio.create_task(replies())
        with suppress(ConnectionError):
            while not self._cut and (data := await reader.read(2**20)):
                if b"\r\nexchange\r\n" in data:
                    self.batches.append(data)
                    lose, self.lose = self.lose, None
                    if lose == "request":
                        break
                    deaf = lose == "reply"
                to_redis.write(data)
        answering.cancel()
        for each in (writer, to_redis):
            each.transport.abort()
            self._writers.discard(each)
