"""A replica of release 0.1.0 with a fake clock, for `test_upgrade.py`. It answers each line with a line.

`begin NAME TEAM` starts a call, and says `ok` or the refusal's code.
`end NAME TOKENS` ends it with that output.
"""

import asyncio
import json
import sys

from middleware import ModelCall, Price, Refusal, Rule, Stack, Usage
from middleware.layers import Budget, RateLimit
from middleware.store import RedisStore
from middleware.testing import FakeClock


async def main(url, rates, budgets):
    calls = {}

    async def terminal(ctx):
        print("ok", flush=True)
        ctx.charge(Usage(10, await calls[ctx.model][0]))

    async def call(name, team):
        fields = {"team": team, "key": "k", "model": name, "session": "s", "price": Price(input=2, output=10)}
        try:
            await chain(ModelCall(**fields, input_tokens=10, output_cap=90))
        except Refusal as refusal:
            print(refusal.code, flush=True)

    async with RedisStore(url, clock=FakeClock()) as store:
        limit = RateLimit(store, [Rule(**rule) for rule in rates])
        chain = Stack().use(limit).use(Budget(store, [Rule(**rule) for rule in budgets])).run(terminal)
        while line := await asyncio.to_thread(sys.stdin.readline):
            verb, name, value = line.split()
            if verb == "begin":
                calls[name] = asyncio.Future(), asyncio.create_task(call(name, value))
            else:
                calls[name][0].set_result(int(value))
                await calls[name][1]
                print("ok", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], *map(json.loads, sys.argv[2:])))
