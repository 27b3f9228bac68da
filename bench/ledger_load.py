"""Admits and settles small calls on Redis, a round for each line of input. `redis_cost.py` runs it.

It uses only what the first release exported, so that any checkout's Python can run it.
"""

import asyncio
import logging
import random
import sys

import uvloop

from middleware import ModelCall, Price, Rule, Stack, Usage
from middleware.layers import Budget, RateLimit
from middleware.store import RedisStore

TEAMS = 200
KEYS_A_TEAM = 5
LIMITS = {"requests": "10M/day", "tokens": "100M/day", "concurrency": 10_000}
"""For the org, each team and each key. They refill slowly, so that every bucket is in use throughout."""
PRICE = Price(input=1, output=4)


async def main(url):
    payers = [{"team": f"team-{n // KEYS_A_TEAM}", "key": f"key-{n}"} for n in range(TEAMS * KEYS_A_TEAM)]
    owners = [{}, *({"team": payer["team"]} for payer in payers[::KEYS_A_TEAM]), *payers]
    chance = random.Random(0)
    longest_seconds = 0

    async def terminal(ctx):
        await asyncio.sleep(chance.random() * longest_seconds)
        ctx.charge(Usage(60, 100))

    async def caller(chain, payers_left):
        for payer in payers_left:
            await chain(ModelCall(**payer, model="m", price=PRICE, input_tokens=70, output_cap=200))

    async with RedisStore(url) as store:
        limit = RateLimit(store, [Rule(**owner, **LIMITS) for owner in owners])
        budget = Budget(store, [Rule(**owner, usd="1M/month") for owner in owners])
        chain = Stack().use(limit).use(budget).run(terminal)
        while line := await asyncio.to_thread(sys.stdin.readline):
            calls, at_once, longest_ms = map(int, line.split())
            longest_seconds = longest_ms / 1000
            payers_left = iter(chance.sample(payers, calls))
            await asyncio.gather(*(caller(chain, payers_left) for _ in range(at_once)))
            print("done", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # it begins a ledger, which warns
    uvloop.run(main(sys.argv[1]))
