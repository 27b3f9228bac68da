"""The CPU that the secrets guardrail adds: a gateway with it beside one without, in one run."""

import os
import statistics
import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import uvloop

from bench import work
from bench.processes import CORES, launch_gateway, pin
from bench.proxy import config, one_round, start_provider

GUARDRAIL = {"check": "secrets", "at": ["input", "output"], "action": "redact", "stream": "window"}
STACK = ["metrics", {"guardrail": GUARDRAIL}, "team", "rate_limit", "budget", "retry", "timeout"]
GUARDED = {"stack": STACK, "store": "sqlite:///guarded.db"}


def jobs():
    yield replace(work.WORKS[0], rounds=21)
    for name, text in (("prose", work.PROSE), ("code", work.CODE)):
        for tens in (1, 3, 10):
            request = work.request(tens * 100_000, work.agent_history(text, 40 * tens), tools=work.TOOLS)
            yield work.Work(f"{tens * 100:,} KB, {name}", request, work.REPLY, 8, 30 // tens, rounds=21)
    for tens in (1, 10):
        history = [*work.agent_history(work.CODE, 40 * tens), {"role": "user", "content": "sk-" + "a1" * 24}]
        request = work.request(tens * 100_000, history, tools=work.TOOLS)
        yield work.Work(f"{tens * 100:,} KB, a secret", request, work.REPLY, 8, 10 // tens, rounds=11)
    yield replace(work.WORKS[-1], rounds=3)


async def main():
    plain = config(await start_provider())
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        pair = [await launch_gateway(running, folder, each, CORES[-1]) for each in (plain | GUARDED, plain)]
        pin(os.getpid(), CORES[0])
        print(f"Microseconds of CPU, medians\n{'':20}{'with':>8}{'without':>10}{'added':>8}{'for a KB':>10}")
        for job in jobs():
            _warm_up, *rounds = [await one_round(pair, job) for _ in range(job.rounds + 1)]
            guarded, bare = (statistics.median(column) for column in zip(*rounds, strict=True))
            added = statistics.median(first - second for first, second in rounds)
            rate = f"{added * 1000 / len(job.request):.1f}" if len(job.request) > 10_000 else ""
            print(f"{job.name:20}{guarded:8.0f}{bare:10.0f}{added:8.0f}{rate:>10}")


if __name__ == "__main__":
    uvloop.run(main())
