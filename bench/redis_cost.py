"""What Redis costs: the gateway's CPU beside the embedded store's, and Redis's own for an admission."""

import asyncio
import logging
import os
import secrets
import statistics
import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import uvloop

from bench import proxy, work
from bench.processes import CORES, cpu_microseconds, launch_gateway, pin
from middleware import ModelCall, Price, Rule, Stack, Usage
from middleware.layers import Budget, RateLimit
from middleware.store import RedisStore
from tests.support.servers import Server

LEVEL = {"requests": "10M/day", "tokens": "10B/day", "concurrency": 10_000}
"""Slow to refill, so that every bucket is in use throughout."""
PRICE = Price(input=1, output=4)


async def gateway_cpu(running, folder, redis):
    config, logs = proxy.config(await proxy.start_provider()), [folder / "redis.log", folder / "embedded.log"]
    gateways = [
        await launch_gateway(
            running, folder, config | store, CORES[-1], running.enter_context(log.open("wb"))
        )
        for store, log in zip(({"store": redis.url}, {}), logs, strict=True)
    ]
    print("\nThe gateway's microseconds of CPU for a 275 B request")
    print(f"{'':16}{'Redis':>10}{'embedded':>14}{'ratio':>8}   its quartiles")
    jobs = [
        replace(work.WORKS[0], name=f"{count} at once", connections=count, calls_each=each, rounds=31)
        for count, each in ((128, 8), (32, 30), (1, 200))
    ]
    for job in jobs:
        await proxy.compare(*gateways, job)
    for gateway, log in zip(gateways, logs, strict=True):
        await proxy.require_booked(gateway[1][1], log, sum(job.calls * (job.rounds + 1) for job in jobs))


async def terminal(ctx):
    await asyncio.sleep(0)
    ctx.charge(Usage(60, 100))


async def redis_cpu(redis, at_once, teams):
    """For each call, both admitted and settled."""
    names = [str(number) for number in range(teams)]
    rules = [Rule(**LEVEL), *(Rule(team=name, key=key, **LEVEL) for name in names for key in ("", "k"))]
    async with RedisStore(f"{redis.url}?prefix={secrets.token_hex(4)}") as store:
        budget = Budget(store, [Rule(team=name, usd="1M/month") for name in names])
        chain = Stack().use(RateLimit(store, rules)).use(budget).run(terminal)

        async def caller(team):
            for _ in range(calls_each):
                await chain(
                    ModelCall(team=team, key="k", model="m", price=PRICE, input_tokens=70, output_cap=200)
                )

        calls_each, rounds = max(300 // at_once, 10), []
        for _ in range(9):
            before = cpu_microseconds(redis.process)
            await asyncio.gather(*(caller(names[number % teams]) for number in range(at_once)))
            rounds.append((cpu_microseconds(redis.process) - before) / calls_each / at_once)
    return statistics.median(rounds)


async def main():
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        redis = running.enter_context(Server(folder, "appendonly yes"))
        for pid in (os.getpid(), redis.process.pid):
            pin(pid, CORES[0])
        await gateway_cpu(running, folder, redis)
        pin(redis.process.pid, CORES[-1])
        print(f"\nRedis {redis.client.info()['redis_version']}, with its append-only file on")
        print(f"{'a batch of':>10}{'teams':>7}{'µs a call':>11}{'calls a second a core':>23}")
        for at_once, teams in ((1, 1), (16, 1), (128, 1), (16, 16), (128, 128)):
            cpu = await redis_cpu(redis, at_once, teams)
            print(f"{at_once:10}{teams:7}{cpu:11.1f}{1e6 / cpu:23,.0f}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # each row begins a ledger
    uvloop.run(main())
