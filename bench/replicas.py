"""Whether limits hold over four replicas when one is killed, and whether waiting teams get their shares."""

import asyncio
import json
import math
import random
import resource
import secrets
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import httptools
import uvloop

from bench import ends, work
from bench.processes import fetch, launch_gateway
from tests.support.servers import Server

CALLERS = 1000
REPLICAS = 4
LEASE_SECONDS = 3

REQUESTS_A_DAY = 5000
SLOTS = 200
BUDGET_USD = 80

OUTPUT_CAP = 16_000
MEDIAN_OUTPUT = 2000
PROMPT_TOKENS = 60
PRICE = {"input": 1, "output": 4}
"""Dollars for a million tokens."""

CALLERS_A_TEAM = 300
SHARES_SECONDS = 5
OTHER_KEY = work.KEY[:-1] + "x"
CUT_OFF = 0
"""The status of a call whose connection was lost."""


@dataclass
class Bill:
    """The provider's own count, which the gateway has no hand in."""

    always_at_cap: bool = False
    begun: int = 0
    active: int = 0
    most_active: int = 0
    usd: float = 0
    chance: random.Random = field(default_factory=lambda: random.Random(0))


class Provider(ends.Parsing):
    """One connection of a provider that answers after a random time, with a random amount of output."""

    parser_type = httptools.HttpRequestParser
    timer = None

    def __init__(self, bill):
        self.bill = bill

    def on_message_complete(self):
        bill = self.bill
        self.parts.clear()
        bill.begun += 1
        bill.active += 1
        bill.most_active = max(bill.most_active, bill.active)
        bill.usd += PROMPT_TOKENS * PRICE["input"] / 1e6
        self.timer = asyncio.get_running_loop().call_later(bill.chance.uniform(0.05, 0.5), self._answer)

    def _answer(self):
        bill = self.bill
        self.timer = None
        output = OUTPUT_CAP
        if not bill.always_at_cap:
            output = min(round(MEDIAN_OUTPUT * bill.chance.lognormvariate(0, 1)), OUTPUT_CAP)
        bill.active -= 1
        bill.usd += output * PRICE["output"] / 1e6
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": output}
        body = json.dumps({"choices": [{"message": {"content": "Done."}}], "usage": usage}).encode()
        self.transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))

    def connection_lost(self, error):
        if self.timer is not None:
            self.timer.cancel()
            self.bill.active -= 1


class Load:
    """Callers who never stop asking. One whose replica has died moves to the next."""

    def __init__(self):
        self.going = True
        self.statuses = Counter()
        self.served_by_key = Counter()
        self.tasks = []

    def add(self, count, ports, key=work.KEY):
        request = work.edited(work.request(275, max_tokens=OUTPUT_CAP), key=key)
        for number in range(count):
            self.tasks.append(asyncio.create_task(self._caller(number, ports, request, key)))

    async def stop(self):
        self.going = False
        await asyncio.gather(*self.tasks)
        unexpected = self.statuses.keys() - {CUT_OFF, 200, 429}
        if unexpected:
            raise SystemExit(f"some calls were answered with {unexpected}: {self.statuses}")

    async def _caller(self, number, ports, request, key):
        loop = asyncio.get_running_loop()
        while self.going:
            number += 1
            port = ports[number % len(ports)]
            with suppress(ConnectionError):
                transport, caller = await loop.create_connection(ends.Caller, "127.0.0.1", port)
                while self.going and not transport.is_closing():
                    status, _ = await caller.call(request)
                    self.statuses[status] += 1
                    if status == 200:
                        self.served_by_key[key] += 1
                    await asyncio.sleep(0.1 if status == 429 else 0)
                transport.close()


async def start_replicas(running, folder, redis, count, bill, **config):
    """Starts a provider, and `count` gateways that share a new ledger."""
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Provider(bill), "127.0.0.1", 0, backlog=2048)
    running.callback(server.close)
    _, provider_port = server.sockets[0].getsockname()
    config |= {
        "store": f"{redis.url}?prefix={secrets.token_hex(4)}",
        "lease": LEASE_SECONDS,
        "providers": {"p": {"base_url": f"http://127.0.0.1:{provider_port}", "dialects": "chat"}},
        "models": {"fast": {"targets": {"provider": "p"}, "price": PRICE}},
        "teams": {
            "three": {"share": 3, "keys": {"key": {"secret": work.KEY}}},
            "one": {"share": 1, "keys": {"key": {"secret": OTHER_KEY}}},
        },
    }
    return await asyncio.gather(*(launch_gateway(running, folder, config) for _ in range(count)))


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


class Outcome(NamedTuple):
    """What the ledger says after a run with a kill."""

    seconds: float
    usage: dict
    leaked: float
    """The sum of all that is still reserved, in whatever units. It should be zero."""


async def run_with_a_kill(folder, redis, org, bill, is_halfway):
    """Runs on until a while after the dead replica's lease, so that what it reserved is competed for too."""
    async with AsyncExitStack() as running:
        replicas = await start_replicas(running, folder, redis, REPLICAS, bill, org=org)
        load = Load()
        began = time.monotonic()
        load.add(CALLERS, [replica.port for replica in replicas])
        await until(lambda: is_halfway(bill))
        replicas[0].process.kill()
        await asyncio.sleep(LEASE_SECONDS + 3)
        runs_out = "concurrency" not in org.get("limits", ())
        while runs_out and bill.active:
            await asyncio.sleep(0.1)
        await load.stop()
        seconds = time.monotonic() - began

        await asyncio.sleep(0.2)  # for the last settlements
        survivor = replicas[1]
        usage = (await fetch(survivor.admin_port, "/admin/usage"))["org"]
        (limit,) = (await fetch(survivor.port, "/v1/usage", work.KEY))["limits"]

    if not load.statuses[429] or not load.statuses[CUT_OFF] or not usage["estimated_usd"]:
        raise SystemExit(f"the limit never bound, or the kill cut no call off: {load.statuses}")
    leaked = usage["held_tokens"] + usage["held_usd"] + limit.get("held", 0)
    if limit["kind"] == "concurrency":
        leaked += limit["amount"] - limit["remaining"]
    return Outcome(seconds, usage, leaked)


def print_row(name, *, allowed, served, recorded, leaked, may_overshoot=False):
    """Prints one limit's result, and returns whether it passes."""
    overshoot = max(served - allowed, recorded - allowed, 0)
    print(f"{name:34}{allowed:9.6g}{served:10.5g}{recorded:9.5g}{overshoot:11.4g}{leaked:8g}")
    if leaked:
        return False
    return may_overshoot or not overshoot


async def check_requests(folder, redis):
    bill = Bill()
    org = {"limits": {"requests": f"{REQUESTS_A_DAY}/day"}}
    outcome = await run_with_a_kill(folder, redis, org, bill, lambda bill: bill.begun > REQUESTS_A_DAY / 2)
    refill = int(outcome.seconds * REQUESTS_A_DAY / 86_400)
    return print_row(
        "requests",
        allowed=REQUESTS_A_DAY + refill,
        served=bill.begun,
        recorded=outcome.usage["requests"],
        leaked=outcome.leaked,
    )


async def check_concurrency(folder, redis):
    bill = Bill()
    org = {"limits": {"concurrency": SLOTS}}
    outcome = await run_with_a_kill(folder, redis, org, bill, lambda bill: bill.begun > 5 * SLOTS)
    return print_row(
        "concurrency", allowed=SLOTS, served=bill.most_active, recorded=math.nan, leaked=outcome.leaked
    )


async def check_budget(folder, redis, enforce, always_at_cap=False):
    bill = Bill(always_at_cap)
    org = {"budget": {"usd": f"{BUDGET_USD}/month", "enforce": enforce}}
    outcome = await run_with_a_kill(folder, redis, org, bill, lambda bill: bill.usd > BUDGET_USD / 2)
    name = f"USD, {enforce}"
    if always_at_cap:
        name += ", all replies at cap"
    return print_row(
        name,
        allowed=BUDGET_USD,
        served=bill.usd,
        recorded=outcome.usage["usd"],
        leaked=outcome.leaked,
        may_overshoot=enforce != "strict",
    )


async def check_exactness(folder, redis):
    print(f"\n{REPLICAS} replicas, {CALLERS:,} callers, one replica killed halfway")
    print(f"{'':34}{'allowed':>9}{'provider':>10}{'ledger':>9}{'overshoot':>11}{'leaked':>8}")
    passed = [
        await check_requests(folder, redis),
        await check_concurrency(folder, redis),
        await check_budget(folder, redis, "strict"),
        await check_budget(folder, redis, "estimate"),
        await check_budget(folder, redis, "estimate", always_at_cap=True),
    ]
    return all(passed)


async def measure_shares(folder, redis, limits, replica_count, teams_apart):
    """Returns the ratio of the two teams' calls, and their calls a second together."""
    async with AsyncExitStack() as running:
        stack = ["metrics", {"rate_limit": {"wait": "60s"}}]
        replicas = await start_replicas(
            running, folder, redis, replica_count, Bill(), org={"limits": limits}, stack=stack
        )
        ports = [replica.port for replica in replicas]
        load = Load()
        load.add(CALLERS_A_TEAM, ports[:1] if teams_apart else ports)
        load.add(CALLERS_A_TEAM, ports[1:] if teams_apart else ports, OTHER_KEY)
        await asyncio.sleep(2)  # until the queues have formed
        load.served_by_key.clear()
        await asyncio.sleep(SHARES_SECONDS)
        three = load.served_by_key[work.KEY]
        one = load.served_by_key[OTHER_KEY]
        await load.stop()
    return three / one, (three + one) / SHARES_SECONDS


async def check_fairness(folder, redis):
    print(f"\nShares of 3 and 1, with {CALLERS_A_TEAM} callers each")
    print(f"{'':58}{'ratio':>6}{'calls a second':>16}")
    layouts = (("1 replica", 1, False), ("2 replicas", 2, False), ("2, a team on each", 2, True))
    fair = True
    for limits in ({"requests": "200/s"}, {"concurrency": 60}):
        for name, replica_count, teams_apart in layouts:
            ratio, rate = await measure_shares(folder, redis, limits, replica_count, teams_apart)
            print(f"{json.dumps(limits):34}{name:24}{ratio:6.2f}{rate:16.0f}")
            if abs(ratio / 3 - 1) > 0.1:
                fair = False
    return fair


async def main():
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, hard_limit))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Server(folder, "appendonly yes") as redis:
            exact = await check_exactness(folder, redis)
            fair = await check_fairness(folder, redis)
    if not (exact and fair):
        raise SystemExit("a limit was passed, a reservation leaked, or the shares were off by over a tenth")


if __name__ == "__main__":
    uvloop.run(main())
