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
from bench.proxy import all_rounds, column_medians, config, start_provider

GUARDRAIL = {"check": "secrets", "at": ["input", "output"], "action": "redact", "stream": "window"}
STACK = ["metrics", {"guardrail": GUARDRAIL}, "team", "rate_limit", "budget", "retry", "timeout"]
GUARDED = {"stack": STACK, "store": "sqlite:///guarded.db"}
MESSAGE_WITH_A_SECRET = {"role": "user", "content": "sk-" + "a1" * 24}
LEAST_BYTES_FOR_A_RATE = 10_000
"""For a smaller request the fixed cost dominates, so no cost for a KB is printed."""


def jobs():
    yield replace(work.SMALL, rounds=21)
    for name, text in (("prose", work.PROSE), ("code", work.CODE)):
        for scale in (1, 3, 10):
            history = work.agent_history(text, steps=40 * scale)
            yield large_job(name, history, scale, calls_each=30 // scale, rounds=21)
    for scale in (1, 10):
        history = [*work.agent_history(work.CODE, steps=40 * scale), MESSAGE_WITH_A_SECRET]
        yield large_job("a secret", history, scale, calls_each=10 // scale, rounds=11)
    yield replace(work.STREAMS, rounds=3)


def large_job(name, history, scale, *, calls_each, rounds):
    """Returns a job whose request is `scale` times 100 KB."""
    request = work.request(scale * 100_000, history, tools=work.TOOLS)
    title = f"{scale * 100:,} KB, {name}"
    return work.Work(title, request, work.REPLY, connections=8, calls_each=calls_each, rounds=rounds)


async def compare(guarded, plain, job):
    rounds = await all_rounds((guarded, plain), job)
    guarded_cpu, plain_cpu = column_medians(rounds)
    added = statistics.median(with_it - without_it for with_it, without_it in rounds)
    per_kilobyte = ""
    if len(job.request) > LEAST_BYTES_FOR_A_RATE:
        per_kilobyte = f"{added * 1000 / len(job.request):.1f}"
    print(f"{job.name:20}{guarded_cpu:8.0f}{plain_cpu:10.0f}{added:8.0f}{per_kilobyte:>10}")


async def main():
    settings = config(await start_provider())
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        guarded = await launch_gateway(running, folder, settings | GUARDED, CORES[-1])
        plain = await launch_gateway(running, folder, settings, CORES[-1])
        pin(os.getpid(), CORES[0])
        print("Microseconds of CPU, medians")
        print(f"{'':20}{'with':>8}{'without':>10}{'added':>8}{'for a KB':>10}")
        for job in jobs():
            await compare(guarded, plain, job)


if __name__ == "__main__":
    uvloop.run(main())
