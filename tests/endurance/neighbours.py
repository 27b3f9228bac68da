"""The soak's noisy and quiet teams, and its provider that goes mute.

They have providers of their own, which have no faults by chance, so that each error has a known cause.
"""

import asyncio
import json
import time
from collections import Counter, deque
from contextlib import suppress
from typing import NamedTuple

import aiohttp

from tests.endurance.upstream import LARGE
from tests.support import wire
from tests.support.gateway import PRICE, raw_head
from tests.support.provider import Provider, answer, hang, reply

PATIENCE = 2
"""The seconds after which the mute provider's callers give up."""
MUTE_FROM, MUTE_UNTIL = 0.15, 0.45
"""As parts of the run."""
_PATH = wire.PATHS["chat"]
_UPLOADS = [2**25] * 32 + [2**power for power in range(24, 9, -1)]
"""The sizes that they declare. The smaller ones take whatever room the large ones leave."""
_FLOOD = 30


class Call(NamedTuple):
    began: float
    ended: float
    replica: object
    outcome: str
    """The provider that answered, or else what went wrong."""


class Neighbours:
    def __init__(self, chance, seconds):
        self._chance, self._seconds = chance, seconds
        self.mute_from = self.mute_until = 0
        self.quiet, self.impatient = [], []
        self.noise = Counter()
        self.held_sockets = Counter()
        """How many the noisy team keeps stalled just now, by the replica's process id."""

    async def start_providers(self, running):
        actions = {"steady": self._steady, "mute": self._sometimes_mute, "standby": answer()}
        self._urls = {}
        for name, action in actions.items():
            provider = await running.enter_async_context(Provider().running())
            provider.otherwise, provider.seen = action, deque(maxlen=0)
            self._urls[name] = provider.url

    def add_to(self, config):
        config["providers"] |= {
            name: {"base_url": url, "dialects": ["chat"]} for name, url in self._urls.items()
        }
        for name, provider in (("steady", "steady"), ("rationed", "steady"), ("mute", "mute")):
            targets = [{"provider": provider}, {"provider": "standby", "weight": 0}]
            config["models"][name] = {"targets": targets, "price": PRICE}
        for team in ("noisy", "quiet", "hasty", "restless"):
            config["teams"][team] = {"keys": {"k": {"secret": f"{team}-secret"}}}
        config["teams"]["noisy"] |= {
            "limits": [{"concurrency": 8}, {"name": "ration", "models": ["rationed"], "requests": "1/day"}],
            "stack": [{"timeout": {"first_event": "200ms"}}],
        }
        return config

    async def keep_calling(self, replicas, until):
        self.mute_from, self.mute_until = (
            until - self._seconds * (1 - part) for part in (MUTE_FROM, MUTE_UNTIL)
        )

        async def repeat(behaviour, pause, *arguments):
            while time.monotonic() < until:
                await behaviour(self._chance.choice(replicas), *arguments)
                await asyncio.sleep(self._chance.uniform(0, pause))

        noises = (self._uploads, self._unread, self._flood, self._large, self._late, self._flex)
        await asyncio.gather(
            *(repeat(self._make_noise, 2, noise) for noise in noises),
            *(repeat(self._call, 0.4, self.quiet, "quiet", "steady", 60) for _ in range(2)),
            *(
                repeat(self._call, 0.4, self.impatient, team, "mute", PATIENCE)
                for team in ("hasty", "restless") * 3
            ),
        )

    # The providers.

    async def _steady(self, request, seen):
        if b'"flex"' in seen.body:
            return await reply({"error": {"message": "Busy."}}, 429, {"retry-after": "600"})(request, seen)
        if b"take your time" in seen.body:
            await asyncio.sleep(0.5)
        return await (answer(words=LARGE) if b"at length" in seen.body else answer())(request, seen)

    async def _sometimes_mute(self, request, seen):
        return await (hang if self.mute_from <= time.monotonic() < self.mute_until else answer())(
            request, seen
        )

    # The teams that behave.

    async def _call(self, replica, calls, team, model, patience):
        began, fields = time.monotonic(), {"prompt": "word " * 2_400, "stream": self._chance.random() < 0.5}
        try:
            async with asyncio.timeout(patience):
                got = await replica.call(key=f"{team}-secret", model=model, **fields)
            outcome = got.headers["x-gateway-provider"] if got.status == 200 else got.code
        except TimeoutError:
            outcome = "gave up"
        except (aiohttp.ClientError, ConnectionError):
            outcome = "cut off"
        calls.append(Call(began, time.monotonic(), replica, outcome))

    # The noisy team.

    async def _make_noise(self, replica, noise):
        with suppress(aiohttp.ClientError, ConnectionError):
            await noise(replica)
            self.noise[noise.__name__.strip("_")] += 1

    async def _hold(self, replica, data):
        async with replica.socket(data):
            self.held_sockets[replica.process.pid] += 1
            try:
                await asyncio.sleep(2.5)
            finally:
                self.held_sockets[replica.process.pid] -= 1

    async def _uploads(self, replica):
        await asyncio.gather(*(self._hold(replica, _head(size) + b'{"model": "') for size in _UPLOADS))

    async def _unread(self, replica):
        body = json.dumps(wire.request("chat", "Answer at length.", model="steady")).encode()
        await self._hold(replica, _head(len(body)) + body)

    async def _flood(self, replica):
        await asyncio.gather(*(_noisy_call(replica, model="rationed") for _ in range(_FLOOD)))

    async def _large(self, replica):
        await _noisy_call(replica, prompt='{"quoted": "word"} ' * 100_000)

    async def _late(self, replica):
        await asyncio.gather(*(_noisy_call(replica, prompt="Do take your time.") for _ in range(3)))

    async def _flex(self, replica):
        await _noisy_call(replica, service_tier="flex")


def _head(length):
    return raw_head(_PATH, length, "x-api-key: noisy-secret")


async def _noisy_call(replica, model="steady", **fields):
    await replica.call(key="noisy-secret", model=model, **fields)
