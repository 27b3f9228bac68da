"""The soak's clients. Some hang up, trickle or stop reading."""

import asyncio
import json
import time
from collections import Counter, defaultdict
from itertools import count

import aiohttp

from tests.endurance.world import mark
from tests.support import wire
from tests.support.gateway import raw_head

CAP = 50
LONGEST_PROMPT = 40_000
_ENDINGS = {"chat": b"[DONE]", "responses": b"response.completed", "messages": b"message_stop"}
_PATIENCE_SECONDS = 60


class Callers:
    def __init__(self, chance, replicas):
        self._chance, self._replicas, self._numbers = chance, replicas, count()
        self.outcomes = Counter()
        self.unclear = []
        self.cut_off = []
        """When each call that lost its connection began and ended, and on which replica."""
        self.acknowledged = defaultdict(list)
        self.in_flight = 0

    async def keep_calling(self, team, manners, until):
        while time.monotonic() < until:
            manner, replica = self._chance.choice(manners), self._chance.choice(self._replicas)
            began, text = time.monotonic(), mark(team, manner, next(self._numbers))
            self.in_flight += 1
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    outcome = await getattr(self, f"_{manner}")(replica, text, f"{team}-secret")
            except (aiohttp.ClientError, ConnectionError, asyncio.IncompleteReadError):
                outcome = "cut off"
                self.cut_off.append((began, time.monotonic(), replica))
            except (TimeoutError, AssertionError, LookupError, ValueError) as error:
                outcome = "unclear"
                self.unclear.append(f"{text}: {error!r}"[:500])
            self.in_flight -= 1
            self.outcomes[f"{manner}: {outcome}"] += 1
            await asyncio.sleep(self._chance.uniform(0, 0.4))

    def _request(self, text, **fields):
        dialect = self._chance.choice(wire.DIALECTS)
        padding = "word " * self._chance.choice((10, 10, 10, LONGEST_PROMPT // 5 - 100))
        cap = {"max_output_tokens" if dialect == "responses" else "max_tokens": CAP}
        return dialect, wire.request(
            dialect, f"{padding}{text}", model=self._chance.choice(("m", "foreign")), **cap, **fields
        )

    async def _plain(self, replica, text, key):
        dialect, asked = self._request(text)
        got = await replica.send(wire.PATHS[dialect], asked, key=key)
        if got.status != 200:
            return _error_of(got)
        assert wire.TEXT in json.dumps(got.json, ensure_ascii=False), got.body
        return "answered"

    async def _streams(self, replica, text, key):
        dialect, asked = self._request(text, stream=True)
        got = await replica.send(wire.PATHS[dialect], asked, key=key)
        if got.status != 200:
            return _error_of(got)
        if _ENDINGS[dialect] in got.body:
            assert b"world" in got.body, got.body
            return "answered"
        assert json.loads(got.body.rpartition(b"data: ")[2])["error"]["message"]
        return "an error event"

    async def _leaves(self, replica, text, key):
        async with replica.socket(self._raw(text, key)):
            await asyncio.sleep(self._chance.uniform(0, 0.3))
        return "left"

    async def _stalls(self, replica, text, key):
        async with replica.socket(self._raw(text, key)) as (_, writer):
            writer.transport.pause_reading()
            await asyncio.sleep(4)
        return "left"

    async def _trickles(self, replica, text, key):
        data = self._raw(text, key, "connection: close")
        async with replica.socket(data[:-20]) as (reader, writer):
            for at in range(-20, 0) if self._chance.random() < 0.7 else ():
                await asyncio.sleep(0.03)
                writer.write(data[at:][:1])
            status = (await reader.readuntil(b"\r\n")).split()[1].decode()
            assert status != "500" or b"Down." in await reader.read()
            await reader.read()
        return status

    async def _turn(self, replica, text, key):
        session = f"s{int(text.rpartition('/')[2]) // 20}"
        got = await replica.send("/v1/agents/helper/turns", {"input": text, "session": session}, key=key)
        if got.status == 200 and got.json["status"] == "failed":
            got = await self._chance.choice(self._replicas).send(
                f"/v1/sessions/{session}/resume", {}, key=key
            )
        elif got.status == 200:
            self.acknowledged[session].append(text)
        assert b"internal_error" not in got.body, got.body
        return got.json["status"] if got.status == 200 else _error_of(got)

    def _raw(self, text, key, *lines):
        dialect, asked = self._request(text, stream=True)
        body = json.dumps(asked).encode()
        return raw_head(wire.PATHS[dialect], len(body), f"x-api-key: {key}", *lines) + body


def _error_of(got):
    assert got.message and got.json["error"].get("code") != "internal_error", got.body
    return got.status
