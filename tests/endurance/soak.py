"""Mixed traffic on two replicas and Redis, under seeded faults. Then it checks what must hold regardless."""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from bisect import bisect_right
from collections import Counter, deque
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import psutil
import uvloop

from tests.endurance.callers import CAP, LONGEST_PROMPT, Callers
from tests.endurance.world import World
from tests.support.gateway import PRICE, config_for, served
from tests.support.provider import Provider
from tests.support.servers import Server

LEASE = 8
A_SECOND, AT_ONCE, USD_A_MINUTE = 4, 2, 0.03
USD_A_REPLY = 0.00022
MOST_USD_ESTIMATED = (LONGEST_PROMPT / 4 * PRICE["input"] + CAP * PRICE["output"]) / 1e6
"""For one attempt: its prompt and its cap."""
CROWDS = {
    "wild": (16, ["plain"] * 10 + ["streams"] * 14 + ["turn"] * 6 + ["leaves"] * 3 + ["trickles"]),
    "deaf": (1, ["stalls"]),
    **{team: (4, ["plain", "streams"]) for team in ("rated", "slotted", "budgeted")},
}


class Soak:
    def __init__(self, seed, seconds, folder):
        self.seconds, self.folder, self.chance = seconds, folder, random.Random(seed)
        self.world, self.kills, self.levels, self.tracebacks = World(random.Random(seed)), [], [], []
        self.budget = round(USD_A_MINUTE * seconds / 60, 4)
        self.in_doubt_at_kills = 0

    def write_configs(self, number):
        dialects = {"p": ["chat", "responses", "messages"], "q": ["chat"], "r": ["messages"]}
        own = {
            "rated": {"limits": {"requests": f"{A_SECOND}/s"}},
            "slotted": {"limits": {"concurrency": AT_ONCE}},
            "budgeted": {"budget": {"usd": f"{self.budget}/month", "enforce": "strict"}},
            "wild": {"agents": ["helper"], "limits": {"tokens": f"{100 + number}M/min", "concurrency": 100}},
        }
        guardrail = [{"guardrail": {"check": "secrets", "stream": "window"}}] * (number % 2)
        config = config_for(
            "",
            providers={
                name: {"base_url": self.provider.url, "dialects": each} for name, each in dialects.items()
            },
            models={
                "m": {"targets": [{"provider": "p"}, {"provider": "q"}], "price": PRICE},
                "foreign": {"targets": [{"provider": "r"}], "price": PRICE},
            },
            teams={
                team: {"keys": {"k": {"secret": f"{team}-secret"}}, **own.get(team, {})} for team in CROWDS
            },
            tools={"charge": {"http": f"{self.provider.url}/charge"}},
            agents={
                "helper": {
                    "model": "m",
                    "tools": ["charge"],
                    "settings": {"max_tokens": CAP},
                    "dialect": "chat",
                }
            },
            stack=[
                "metrics",
                *guardrail,
                "rate_limit",
                "budget",
                "retry",
                {"timeout": {"first_event": 3, "idle": 3}},
            ],
            store=self.redis.url,
            lease=LEASE,
            read_timeout=3,
            write_timeout=2,
        )
        for workers in (1, 2):
            (new := self.folder / "new").write_text(json.dumps(config | {"workers": workers}))
            new.rename(self.folder / f"{workers}.json")

    async def run(self):
        async with AsyncExitStack() as running:
            self.redis = running.enter_context(Server(self.folder, "appendonly yes"))
            self.provider = await running.enter_async_context(Provider().running())
            self.provider.otherwise, self.provider.seen = self.world, deque(maxlen=0)
            self.write_configs(0)
            self.replicas = [
                await running.enter_async_context(served("serve", "-c", self.folder / f"{workers}.json"))
                for workers in (1, 2)
            ]
            readers = [
                asyncio.create_task(self._read(pipe))
                for each in self.replicas
                for pipe in (each.process.stdout, each.process.stderr)
            ]
            running.push_async_callback(asyncio.wait, readers)
            for reader in readers:
                running.callback(reader.cancel)
            self.callers, until = (
                Callers(random.Random(self.chance.random()), self.replicas),
                time.monotonic() + self.seconds,
            )
            await asyncio.gather(
                *(
                    self.callers.keep_calling(team, manners, until)
                    for team, (size, manners) in CROWDS.items()
                    for _ in range(size)
                ),
                self._meddle(until - LEASE),
                self._sample(until),
            )
            return [each async for each in self._checks()]

    async def _read(self, pipe):
        while data := await pipe.read(2**16):
            self.tracebacks += [data.decode(errors="replace")[:2_000]] * (b"Traceback" in data)

    async def _meddle(self, until):
        while True:
            for name in self.chance.sample(["a killed worker", "a frozen Redis", "a reload"], 3):
                if time.monotonic() + (pause := self.chance.uniform(4, 10)) > until:
                    return
                await asyncio.sleep(pause)
                self.world.faults[name] += 1
                if name == "a reload":
                    self.write_configs(self.world.faults[name])
                elif name == "a frozen Redis":
                    self.redis.freeze()
                    await asyncio.sleep(self.chance.uniform(0.5, 3))
                    self.redis.thaw()
                else:
                    self.chance.choice(psutil.Process(self.replicas[1].process.pid).children()).kill()
                    self.kills.append(now := time.monotonic())
                    self.in_doubt_at_kills += self.callers.in_flight + sum(
                        each > now - 1 for each in self.world.recent
                    )

    async def _sample(self, until):
        while time.monotonic() < until:
            with suppress(psutil.Error):  # a worker was just killed
                self.levels.append([value for each in self.replicas for value in _level(each.process.pid)])
            await asyncio.sleep(0.5)

    async def _checks(self):
        """Each is whether it holds, and what was seen."""
        world, callers, lone = self.world, self.callers, self.replicas[0]
        stray = [
            (began, ended)
            for began, ended, replica in callers.cut_off
            if replica is lone or not any(began - 0.5 <= kill <= ended for kill in self.kills)
        ]
        yield (
            not (callers.unclear or stray or self.tracebacks),
            (
                f"{callers.outcomes.total():,} calls were answered or told why not, "
                f"but for {len(callers.cut_off)} that a killed worker cut off. "
                f"Unclear: {callers.unclear[:3]}, {stray[:3]}, {self.tracebacks[:1]}"
            ),
        )
        times = sorted(world.arrivals["rated"].values())
        # A call reaches the provider a moment after it was admitted, or after a frozen Redis has answered.
        burst = max(bisect_right(times, each + 10) - at for at, each in enumerate(times))
        most = A_SECOND * (times[-1] - times[0] + 2)
        yield (
            len(times) <= most and burst <= A_SECOND * 12,
            f"the rate let {len(times)} pass of {most:.0f}, and {burst} in 10 s",
        )
        yield (
            world.most_active["slotted"] == AT_ONCE,
            f"at most {world.most_active['slotted']} ran at once, of {AT_ONCE}",
        )
        spent = world.whole["budgeted"] * USD_A_REPLY
        yield 0 < spent <= self.budget, f"the provider served ${spent:.4f} of a budget of ${self.budget}"

        for _ in range(4 * LEASE):
            if not (usage := await lone.usage(None))["held_tokens"]:
                break
            await asyncio.sleep(0.5)
        slots = (await lone.send("/v1/usage", key="slotted-secret")).json["limits"][0]["remaining"]
        yield (
            (usage["held_tokens"], usage["held_usd"], slots) == (0, 0, AT_ONCE),
            f"{usage['held_tokens']} tokens are held, and {slots} slots free",
        )

        books = [await lone.usage(team) for team in CROWDS if team != "deaf"]
        whole, in_doubt = world.whole.total(), world.in_doubt.total() - world.in_doubt["deaf"]
        booked, estimated = (sum(each[name] for each in books) for name in ("usd", "estimated_usd"))
        exact = (booked - estimated) / USD_A_REPLY
        agrees = (
            whole - self.in_doubt_at_kills - 0.01 <= exact <= whole + in_doubt + 0.01
            and booked >= whole * USD_A_REPLY
        )
        yield (
            agrees and estimated <= (in_doubt + self.in_doubt_at_kills) * MOST_USD_ESTIMATED,
            (
                f"the ledger has {exact:,.1f} replies by their own usage and ${estimated:.2f} by estimate; "
                f"the provider sent {whole:,} whole, and {in_doubt:,} were broken or left"
            ),
        )

        lost = 0
        for session, texts in callers.acknowledged.items():
            stored = (await lone.send(f"/v1/sessions/{session}", key="wild-secret")).json.get(
                "transcript", []
            )
            lost += len(set(texts) - {each["content"] for each in stored if each["role"] == "user"})
        turns = sum(map(len, callers.acknowledged.values()))
        yield turns > 0 and not lost, f"{lost} of {turns:,} acknowledged turns were lost"
        runs = Counter(world.tool_runs.values())
        yield runs.keys() == {1}, f"{runs[1]:,} tool calls ran once, and {runs.total() - runs[1]} more often"

        quarter = len(self.levels) // 4
        before, after = (
            [*map(statistics.median, zip(*part, strict=True))]
            for part in (self.levels[quarter : 2 * quarter], self.levels[-quarter:])
        )
        level = all(
            late <= early + slack for early, late, slack in zip(before, after, (15, 30, 15, 30), strict=True)
        )
        yield (
            level,
            f"MB and descriptors, of each replica: {[*map(round, before)]}, then {[*map(round, after)]}",
        )


def _level(pid):
    """The MB and descriptors of a replica, with its workers."""
    family = [top := psutil.Process(pid), *top.children()]
    return sum(each.memory_info().rss for each in family) / 1e6, sum(each.num_fds() for each in family)


async def main(seed, minutes):
    with tempfile.TemporaryDirectory() as folder:
        checks = await (soak := Soak(seed, 60 * minutes, Path(folder))).run()
    for tally in (soak.world.faults, soak.callers.outcomes):
        print(", ".join(f"{name} x{count}" for name, count in sorted(tally.items())), end="\n\n")
    for holds, seen in checks:
        print("ok  " if holds else "FAIL", seen)
    return all(holds for holds, _ in checks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=15)
    sys.exit(not uvloop.run(main(**vars(parser.parse_args()))))
