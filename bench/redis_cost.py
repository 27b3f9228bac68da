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

LIMITS = {"requests": "10M/day", "tokens": "10B/day", "concurrency": 10_000}
"""For the org, each team and each key. They refill slowly, so that every bucket is in use throughout."""
PRICE = Price(input=1, output=4)
GATEWAY_ROUNDS = 31
REDIS_ROUNDS = 9


async def compare_gateway_cpu(running, folder, redis):
    """Prints the CPU of a gateway on Redis beside that of one on the embedded store."""
    config = proxy.config(await proxy.start_provider())
    configs = {"redis": config | {"store": redis.url}, "embedded": config}
    gateways = []
    logs = []
    for name, its_config in configs.items():
        log = folder / f"{name}.log"
        output = running.enter_context(log.open("wb"))
        gateways.append(await launch_gateway(running, folder, its_config, CORES[-1], output))
        logs.append(log)

    print("\nThe gateway's microseconds of CPU for a 275 B request")
    print(f"{'':16}{'Redis':>10}{'embedded':>14}{'ratio':>8}   its quartiles")
    calls_made = 0
    for connections, calls_each in ((128, 8), (32, 30), (1, 200)):
        job = replace(
            work.SMALL,
            name=f"{connections} at once",
            connections=connections,
            calls_each=calls_each,
            rounds=GATEWAY_ROUNDS,
        )
        await proxy.compare(*gateways, job)
        calls_made += job.calls * (job.rounds + 1)  # the first round warms up

    for gateway, log in zip(gateways, logs, strict=True):
        await proxy.require_booked(gateway.admin_port, log, calls_made)


async def terminal(ctx):
    await asyncio.sleep(0)
    ctx.charge(Usage(60, 100))


async def redis_cpu_per_call(redis, at_once, team_count):
    """The microseconds of Redis's CPU that it takes to admit and to settle one call."""
    teams = [str(number) for number in range(team_count)]
    rules = [Rule(**LIMITS)]
    for team in teams:
        rules += [Rule(team=team, **LIMITS), Rule(team=team, key="k", **LIMITS)]
    calls_each = max(300 // at_once, 10)

    async with RedisStore(f"{redis.url}?prefix={secrets.token_hex(4)}") as store:
        budget = Budget(store, [Rule(team=team, usd="1M/month") for team in teams])
        chain = Stack().use(RateLimit(store, rules)).use(budget).run(terminal)

        async def caller(team):
            for _ in range(calls_each):
                call = ModelCall(team=team, key="k", model="m", price=PRICE, input_tokens=70, output_cap=200)
                await chain(call)

        results = []
        for _ in range(REDIS_ROUNDS):
            before = cpu_microseconds(redis.process)
            await asyncio.gather(*(caller(teams[number % team_count]) for number in range(at_once)))
            used = cpu_microseconds(redis.process) - before
            results.append(used / calls_each / at_once)
    return statistics.median(results)


async def main():
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        redis = running.enter_context(Server(folder, "appendonly yes"))
        # Whatever is being measured has the last core to itself.
        pin(os.getpid(), CORES[0])
        pin(redis.process.pid, CORES[0])
        await compare_gateway_cpu(running, folder, redis)

        pin(redis.process.pid, CORES[-1])
        print(f"\nRedis {redis.client.info()['redis_version']}, with its append-only file on")
        print(f"{'a batch of':>10}{'teams':>7}{'µs a call':>11}{'calls a second a core':>23}")
        for at_once, team_count in ((1, 1), (16, 1), (128, 1), (16, 16), (128, 128)):
            cpu = await redis_cpu_per_call(redis, at_once, team_count)
            print(f"{at_once:10}{team_count:7}{cpu:11.1f}{1e6 / cpu:23,.0f}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # each row begins a ledger, which warns
    uvloop.run(main())
