"""A ledger of format 1 is taken over with nothing lost, beside the replicas of 0.1.0 that are writing it."""

import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from middleware import Rule
from middleware.layers import Budget, RateLimit
from middleware.store import RedisStore
from middleware.store.redis import batcher
from tests.support.calls import Open
from tests.support.gateway import until

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
RELEASE = "3bb1138"
RATES = [
    {"team": "a", "concurrency": 2, "tokens": "100k/day"},
    {"team": "b", "requests": "3/day"},
    {"team": "c", "requests": "1/day", "per": "session"},
]
BUDGETS = [{"team": "a", "tokens": "9000/month"}, {"team": "a", "tokens": "9000/day", "per": "session"}]
LEFT_OF_FORMAT_1 = (b"held", b"holds", b"buckets", b"layers", b"accounts", b"ages", b"replicas", b"upgrade")


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(batcher, "_HEARTBEAT_TICKS", 1)
    monkeypatch.setattr(batcher, "_SWEEP_GRACE_AT_START", 0)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the release's library, from this repository's history."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", RELEASE, "middleware"], cwd=HERE.parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("this clone lacks the release's commit")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


@asynccontextmanager
async def old_replica(release, redis):
    arguments = (HERE / "old_replica.py", redis.url, json.dumps(RATES), json.dumps(BUDGETS))
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", *arguments, stdin=pipe, stdout=pipe, env={"PYTHONPATH": str(release)}
    )

    async def tell(line):
        process.stdin.write(f"{line}\n".encode())
        return (await process.stdout.readline()).decode().strip()

    try:
        yield tell, process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


class NewReplica:
    def __init__(self, store):
        self.store = store
        self.limit = RateLimit(store, [Rule(**rule) for rule in RATES])
        self.budget = Budget(store, [Rule(**rule) for rule in BUDGETS])

    async def call(self, team, size=10):
        """True, or the refusal's code."""
        call = Open(self.limit, self.budget, team=team, size=size, session="s")
        verdict = await call.admitted
        if verdict is True:
            await call.end()
        return getattr(verdict, "code", verdict)

    async def budgets(self):
        accounts = await self.store.read_counters(self.budget.limits.all, "a session s")
        return [(account.spent, account.held) for account in accounts]

    async def comes_to(self, spent, held):
        async def has_come():
            return await self.budgets() == [(spent, held)] * 2

        await until(has_come)


async def test_old_replicas_pass_no_limit_and_their_last_calls_are_charged_what_they_used(
    release, redis, clock
):
    async with old_replica(release, redis) as (tell, process):
        lines = ("begin 1 a", "end 1 40", "begin 2 b", "end 2 0", "begin 3 a", "begin 4 a")
        assert [await tell(line) for line in lines] == ["ok"] * 6
        async with RedisStore(redis.url, clock=clock):
            pass  # it goes before it has taken any step but the first
        async with RedisStore(redis.url, clock=clock) as one, RedisStore(redis.url, clock=clock) as other:
            new, another = NewReplica(one), NewReplica(other)
            assert (await new.budgets(), await another.budgets()) == ([(50, 200)] * 2,) * 2
            assert await new.call("a") == "rate_limit_exceeded"  # the old replica has both slots

            # A rate is the old replica's to take from until a new one has used it.
            assert await tell("begin 5 b") == "ok"
            assert [await each.call("b") for each in (new, another)] == [True, "rate_limit_exceeded"]
            assert await new.call("c") is True
            assert [await tell(line) for line in ("begin 6 b", "begin 7 c")] == ["rate_limit_exceeded"] * 2
            assert await tell("begin 8 a") == "store_unavailable"

            assert [await tell(line) for line in ("end 3 5000", "end 4 0", "end 5 0")] == ["ok"] * 3
            await another.comes_to(5070, 0)
            assert [await new.call("a", size) for size in (3931, 3930)] == ["insufficient_quota", True]

            process.stdin.close()
            await process.wait()
            reports = await one.month_to_date([("a", None), ("b", None)])
            assert [(each.totals.requests, each.totals.estimated_cost) for each in reports] == [
                (4, 0),
                (3, 0),
            ]
            await until(lambda: b"format\x02" in redis.do("HGET", "{scallion}:ledger", "ledger"))
    async with old_replica(release, redis) as (_, process):
        assert await process.wait() == 1


async def test_a_killed_old_replica_is_charged_by_estimate_and_nothing_of_its_format_is_left(
    release, redis, clock
):
    async with old_replica(release, redis) as (tell, _):
        assert [await tell(line) for line in ("begin 1 a", "end 1 40", "begin 2 a")] == ["ok"] * 3
    stores = [RedisStore(redis.url, clock=clock) for _ in range(2)]
    await asyncio.gather(*(store.__aenter__() for store in stores))
    new = NewReplica(stores[0])
    assert await new.budgets() == [(50, 100)] * 2
    _, tokens = await new.store.read_counters(new.limit.limits.all[:2])
    assert tokens.remaining(clock.now()) == 100_000 - 150

    clock.advance(61)
    await new.comes_to(150, 0)
    records = [record async for page in new.store.export("a") for record in page]
    assert sorted(sum(record.amounts[1:3] or record.amounts) for record in records) == [50, 100, 150]

    clock.advance(3 * 86_400)
    await until(lambda: not [key for key in redis.do("KEYS", "*") if key.split(b":")[1] in LEFT_OF_FORMAT_1])
    assert (await new.budgets())[0] == (150, 0)
    await asyncio.gather(*(store.__aexit__() for store in stores))
