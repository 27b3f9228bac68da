"""Teams share a cache's room, and none can take another's fair part."""

import os
from contextlib import nullcontext

import pytest

from middleware.store import MemoryCache, RedisCache
from tests.support.agents import hosting
from tests.support.gateway import OTHER_KEY
from tests.support.provider import answer
from tests.support.servers import on_both_stores


@pytest.fixture(params=["memory", "redis"])
async def entries(request, redis):
    in_memory = request.param == "memory"
    async with nullcontext(MemoryCache("1MB")) if in_memory else RedisCache(redis.url, "1MB") as opened:
        yield opened


async def kept(entries, team, count):
    return sum([await entries.get(f"{team}{number}", team) is not None for number in range(count)])


async def test_the_team_that_has_most_makes_room(entries):
    for number in range(10):
        await entries.put(f"b{number}", bytes(20_000), 60, "b")
    for number in range(100):
        await entries.put(f"a{number}", bytes(20_000), 600, "a")
    assert (await kept(entries, "b", 10), await kept(entries, "a", 100)) == (10, 39)
    for number in range(10, 100):
        await entries.put(f"b{number}", bytes(20_000), 60, "b")
    assert {await kept(entries, "b", 100), await kept(entries, "a", 100)} == {24, 25}


async def test_one_huge_entry_does_not_push_out_the_others(entries):
    for number in range(10):
        await entries.put(f"b{number}", bytes(20_000), 60, "b")
    await entries.put("a0", bytes(990_000), 60, "a")
    assert (await kept(entries, "b", 10), await kept(entries, "a", 1)) == (10, 0)


@pytest.mark.parametrize("size", [2**18 - 1, 2**18, 2**19, 600_000])
async def test_a_long_entry_comes_back_whole(entries, size):
    entry = os.urandom(size)
    await entries.put("key", entry, 60)
    assert await entries.get("key") == entry


async def test_a_teams_burst_of_writes_does_not_make_redis_skip_anothers(redis):
    async with RedisCache(redis.url) as entries:
        for number in range(20):
            await entries.put(f"a{number}", bytes(2**20), 60, "a")
        await entries.put("b0", b"entry", 60, "b")
        assert await kept(entries, "b", 1) == 1


@on_both_stores
async def test_a_team_that_fills_the_gateways_cache_leaves_anothers_hits(start, provider):
    gateway = await start(stack=["cache"], cache_size="100kB", **hosting())
    await gateway.call(key=OTHER_KEY)
    provider.otherwise = answer(words=["x" * 10_000])
    for number in range(20):
        await gateway.call(prompt=str(number))
    assert (await gateway.call(key=OTHER_KEY)).headers["x-gateway-cache"] == "hit"
