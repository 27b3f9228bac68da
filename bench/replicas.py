"""Whether limits hold over four replicas when one is killed, and whether waiting teams get their shares."""

import asyncio
import json
import random
import resource
import secrets
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httptools
import uvloop

from bench import ends, work
from bench.processes import fetch, launch_gateway
from tests.support.servers import Server

CALLERS, REPLICAS, LEASE_SECONDS = 1000, 4, 3
REQUESTS, SLOTS, BUDGET_USD = 5000, 200, 80
CAP, PROMPT_TOKENS = 16_000, 60
OTHER_KEY = work.KEY[:-1] + "x"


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
    parser_type = httptools.HttpRequestParser
    timer = None

    def __init__(self, bill):
        self.bill = bill

    def on_message_complete(self):
        bill = self.bill
        self.parts.clear()
        bill.begun, bill.active, bill.usd = bill.begun + 1, bill.active + 1, bill.usd + PROMPT_TOKENS / 1e6
        bill.most_active = max(bill.most_active, bill.active)
        self.timer = asyncio.get_running_loop().call_later(bill.chance.uniform(0.05, 0.5), self._answer)

    def _answer(self):
        bill, self.timer = self.bill, None
        output = CAP if bill.always_at_cap else min(round(2000 * bill.chance.lognormvariate(0, 1)), CAP)
        bill.active, bill.usd = bill.active - 1, bill.usd + output * 4 / 1e6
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
        self.going, self.statuses, self.served, self.tasks = True, Counter(), Counter(), []

    def add(self, count, ports, key=work.KEY):
        request = work.request(275, max_tokens=CAP).replace(work.KEY.encode(), key.encode())
        self.tasks += [
            asyncio.create_task(self._caller(number, ports, request, key)) for number in range(count)
        ]

    async def stop(self):
        self.going = False
        await asyncio.gather(*self.tasks)
        if strange := self.statuses.keys() - {0, 200, 429}:
            raise SystemExit(f"some calls were answered with {strange}: {self.statuses}")

    async def _caller(self, number, ports, request, key):
        while self.going:
            number += 1
            with suppress(ConnectionError):
                port = ports[number % len(ports)]
                transport, caller = await asyncio.get_running_loop().create_connection(
                    ends.Caller, "127.0.0.1", port
                )
                while self.going and not transport.is_closing():
                    status, _ = await caller.call(request)
                    self.statuses[status] += 1
                    self.served[key] += status == 200
                    await asyncio.sleep(0.1 if status == 429 else 0)
                transport.close()


async def start(running, folder, redis, count, bill, **config):
    server = await asyncio.get_running_loop().create_server(
        lambda: Provider(bill), "127.0.0.1", 0, backlog=2048
    )
    running.callback(server.close)
    config |= {
        "store": f"{redis.url}?prefix={secrets.token_hex(4)}",
        "lease": LEASE_SECONDS,
        "providers": {
            "p": {"base_url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", "dialects": "chat"}
        },
        "models": {"fast": {"targets": {"provider": "p"}, "price": {"input": 1, "output": 4}}},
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


async def under_a_kill(folder, redis, org, bill, halfway):
    """Runs on until a while after the dead replica's lease, so that what it held is competed for too."""
    async with AsyncExitStack() as running:
        replicas = await start(running, folder, redis, REPLICAS, bill, org=org)
        load, began = Load(), time.monotonic()
        load.add(CALLERS, [ports[0] for _, ports in replicas])
        await until(lambda: halfway(bill))
        replicas[0][0].kill()
        await asyncio.sleep(LEASE_SECONDS + 3)
        while "concurrency" not in org.get("limits", ()) and bill.active:
            await asyncio.sleep(0.1)
        await load.stop()
        seconds, (port, admin_port) = time.monotonic() - began, replicas[1][1]
        await asyncio.sleep(0.2)
        usage = (await fetch(admin_port, "/admin/usage"))["org"]
        (limit,) = (await fetch(port, "/v1/usage", work.KEY))["limits"]
    if not load.statuses[429] or not load.statuses[0] or not usage["estimated_usd"]:
        raise SystemExit(f"the limit never bound, or the kill cut no call off: {load.statuses}")
    slots = limit["amount"] - limit["remaining"] if limit["kind"] == "concurrency" else 0
    return seconds, usage, slots + usage["held_tokens"] + usage["held_usd"] + limit.get("held", 0)


async def exactness(folder, redis):
    print(f"\n{REPLICAS} replicas, {CALLERS:,} callers, one replica killed halfway")
    print(f"{'':34}{'allowed':>9}{'provider':>10}{'ledger':>9}{'overshoot':>11}{'leaked':>8}")

    def show(name, allowed, served, booked, leaked, must_hold=True):
        overshoot = max(served - allowed, booked - allowed, 0)
        print(f"{name:34}{allowed:9.6g}{served:10.5g}{booked:9.5g}{overshoot:11.4g}{leaked:8g}")
        return not leaked and not (must_hold and overshoot)

    org, held = {"limits": {"requests": f"{REQUESTS}/day"}}, []
    seconds, usage, leaked = await under_a_kill(
        folder, redis, org, bill := Bill(), lambda b: b.begun > REQUESTS / 2
    )
    held.append(
        show("requests", REQUESTS + int(seconds * REQUESTS / 86_400), bill.begun, usage["requests"], leaked)
    )
    org = {"limits": {"concurrency": SLOTS}}
    _, _, leaked = await under_a_kill(folder, redis, org, bill := Bill(), lambda b: b.begun > 5 * SLOTS)
    held.append(show("concurrency", SLOTS, bill.most_active, float("nan"), leaked))
    for enforce, at_cap in (("strict", False), ("estimate", False), ("estimate", True)):
        org, bill = {"budget": {"usd": f"{BUDGET_USD}/month", "enforce": enforce}}, Bill(at_cap)
        _, usage, leaked = await under_a_kill(folder, redis, org, bill, lambda b: b.usd > BUDGET_USD / 2)
        name = f"USD, {enforce}" + ", all replies at cap" * at_cap
        held.append(show(name, BUDGET_USD, bill.usd, usage["usd"], leaked, enforce == "strict"))
    return all(held)


async def ratio_of_shares(folder, redis, limits, count, apart):
    async with AsyncExitStack() as running:
        stack = ["metrics", {"rate_limit": {"wait": "60s"}}]
        replicas = await start(running, folder, redis, count, Bill(), org={"limits": limits}, stack=stack)
        load, ports = Load(), [ports[0] for _, ports in replicas]
        load.add(300, ports[:1] if apart else ports)
        load.add(300, ports[1:] if apart else ports, OTHER_KEY)
        await asyncio.sleep(2)
        load.served.clear()
        await asyncio.sleep(5)
        three, one = load.served[work.KEY], load.served[OTHER_KEY]
        await load.stop()
    return three / one, (three + one) / 5


async def fairness(folder, redis):
    print(f"\nShares of 3 and 1, with 300 callers each\n{'':58}{'ratio':>6}{'calls a second':>16}")
    fair = True
    for limits in ({"requests": "200/s"}, {"concurrency": 60}):
        for name, count, apart in (
            ("1 replica", 1, False),
            ("2 replicas", 2, False),
            ("2, a team on each", 2, True),
        ):
            ratio, rate = await ratio_of_shares(folder, redis, limits, count, apart)
            print(f"{json.dumps(limits):34}{name:24}{ratio:6.2f}{rate:16.0f}")
            fair &= count > 1 or abs(ratio / 3 - 1) <= 0.1
    return fair


async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with tempfile.TemporaryDirectory() as name, Server(folder := Path(name), "appendonly yes") as redis:
        if not all([await exactness(folder, redis), await fairness(folder, redis)]):
            raise SystemExit("a limit was passed, a hold leaked, or the shares were off by more than a tenth")


if __name__ == "__main__":
    uvloop.run(main())
