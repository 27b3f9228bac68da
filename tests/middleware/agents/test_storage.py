"""What a team stores: nothing for a refused turn, a bounded amount in all, and a page at a time."""

import asyncio
import json
import random
import re
from contextlib import closing

import aiohttp
import pytest
from redis import Redis

from gateway.host import Host
from middleware import Refusal
from middleware.store.redis.address import parse_redis_url
from tests.support import toys, wire
from tests.support.agents import calls, heard, hosting, resume, says, session, turn
from tests.support.formats import restore
from tests.support.gateway import OTHER_KEY, model, until
from tests.support.ledger import rows
from tests.support.oversight import BY_WORD, guarded
from tests.support.servers import Server, on_both_stores

pytestmark = pytest.mark.usefixtures("agent_setup")

TURNS = "/v1/agents/helper/turns"
PREFIX = "{scallion:sessions}:"
ONE_A_DAY = {"limits": {"requests": "1/day"}}


class SqliteContents:
    def __init__(self, folder):
        self._folder = folder

    def everything(self):
        tables = ("sessions", "session_log", "facts", "checkpoints", "team_sizes")
        return [rows(self._folder, f"SELECT * FROM {table}") for table in tables]

    def log(self, name):
        query = f"SELECT chunk FROM session_log WHERE id = '{name}' ORDER BY position"
        return [chunk for (chunk,) in rows(self._folder, query)]

    def spoil(self, name, position):
        rows(
            self._folder,
            f"UPDATE session_log SET chunk = x'7b' WHERE id = '{name}' AND position = {position}",
        )

    def cut(self, name, length):
        rows(self._folder, f"DELETE FROM session_log WHERE id = '{name}' AND position >= {length}")

    def drop_checkpoint(self, name):
        rows(self._folder, f"DELETE FROM checkpoints WHERE id = '{name}'")


class RedisContents:
    def __init__(self, url):
        address = parse_redis_url(url)
        self._client = Redis(*address.nodes[0], db=address.db)
        self._prefix = f"{{{address.prefix}:sessions}}:"

    def close(self):
        self._client.close()

    def everything(self):
        """A lock leaves its token, in place of the last."""
        found = {}
        for key in self._client.keys(f"{self._prefix}*"):
            if b":session:" in key:
                found[key] = self._client.hgetall(key) | {b"token": b""}
            else:
                found[key] = self._client.dump(key)
        return found

    def log(self, name):
        return self._client.lrange(f"{self._prefix}log:a\n{name}", 0, -1)

    def spoil(self, name, position):
        self._client.lset(f"{self._prefix}log:a\n{name}", position, b"{")

    def cut(self, name, length):
        self._client.ltrim(f"{self._prefix}log:a\n{name}", 0, length - 1)

    def drop_checkpoint(self, name):
        self._client.hdel(f"{self._prefix}session:a\n{name}", "start", "checkpoint")


@pytest.fixture
def contents(request, store_url, tmp_path):
    if request.node.callspec.params["store_url"] == "embedded":
        yield SqliteContents(tmp_path)
    else:
        with closing(RedisContents(store_url)) as in_redis:
            yield in_redis


async def stored_bytes(gateway, team="a"):
    return await gateway.metric("gateway_stored_bytes", team=team)


def refusing(provider):
    """Configs that serve one turn, and then refuse the input `forbidden`, each with its error's code."""
    limited = {"base_url": provider.url, "dialects": ["chat"], **ONE_A_DAY}
    return {
        "rate": (hosting(team=ONE_A_DAY), "rate_limit_exceeded"),
        "budget": (hosting(team={"budget": {"tokens": "10k/day"}}), "insufficient_quota"),
        "provider": (hosting() | {"providers": {"p": limited}}, "rate_limit_exceeded"),
        "guardrail": (hosting() | guarded(check=BY_WORD, at="input"), "guardrail_blocked"),
    }


@on_both_stores
@pytest.mark.parametrize("by", ["rate", "budget", "provider", "guardrail"])
async def test_a_refused_turn_stores_nothing(start, provider, clock, contents, by):
    config, code = refusing(provider)[by]
    gateway = await start(**config)
    provider.will(says("Done.", counts=wire.Counts(10, 10_000)))
    assert (await turn(gateway, session="old"))["status"] == "completed"
    before = contents.everything()
    clock.advance(1)
    results = [
        await turn(gateway, "forbidden"),
        await turn(gateway, "forbidden " * 10_000, stream=True),
        await turn(gateway, "forbidden", session="new"),
        await turn(gateway, "forbidden", session="old"),
    ]
    assert [each["error"]["code"] for each in results] == [code] * 4
    assert [each["session"] for each in results] == ["", "", "new", "old"]
    assert (await gateway.call(model="agent/helper", prompt="forbidden")).code == code
    assert (contents.everything(), len(provider.seen)) == (before, 1)


@on_both_stores
async def test_a_reply_and_the_starts_of_its_calls_are_one_write_before_any_call_ends(
    start, provider, log, contents
):
    gateway = await start(**hosting({"wait": {}}))
    provider.will(calls(*[("wait", {"gate": "x"})] * 3))
    running = asyncio.create_task(turn(gateway, session="s"))
    await until(lambda: len(log) == 3)
    writes = [[json.loads(line)["type"] for line in chunk.splitlines()] for chunk in contents.log("s")]
    assert writes == [["began"], ["said", "started", "started", "started"]]
    toys.gates["x"].set()
    assert (await running)["status"] == "completed"


async def test_a_host_stores_nothing_of_a_refused_turn(write_config, tmp_path):
    async with Host(write_config(**hosting(team=ONE_A_DAY))) as host:
        first, second = [await host.run("helper", "Hi", team="a") for _ in range(2)]
        assert (first.status, second.error.code, second.session) == ("completed", "rate_limit_exceeded", "")
        await host.run("helper", "Hi", team="a", session="mine")
        with pytest.raises(Refusal, match="no such session"):
            await host.resume("mine", team="a")
    assert rows(tmp_path, "SELECT DISTINCT id FROM session_log") == [(first.session,)]


@on_both_stores
async def test_a_turn_that_is_refused_midway_is_kept_and_refused_resumes_add_nothing(
    start, provider, clock, contents, log
):
    gateway = await start(**hosting({"add": {}}, team=ONE_A_DAY))
    provider.will(calls(("add", {"a": 1})))
    assert (await turn(gateway, session="s"))["status"] == "failed"
    before = contents.everything()
    assert [(await resume(gateway, "s"))["status"] for _ in range(2)] == ["failed"] * 2
    assert contents.everything() == before
    clock.advance(86_400)
    assert ((await resume(gateway, "s"))["status"], len(log)) == ("completed", 1)


async def test_a_refused_turn_leaves_a_paused_one_as_it_was(start, provider, clock):
    policy = [{"tool": "add", "effect": "require_approval"}]
    gateway = await start(**hosting({"add": {}}, team=ONE_A_DAY, policy=policy))
    provider.will(calls(("add", {"a": 1})))
    paused = await turn(gateway, session="s")
    assert (await turn(gateway, session="s"))["status"] == "failed"
    assert (await resume(gateway, "s"))["pending"] == paused["pending"] != []


async def test_a_large_turn_that_is_out_of_requests_is_not_scanned(start, log):
    toys.gates["check"].set()
    guardrails = [{"check": "tests.support.checks:slow", "at": "input"}]
    gateway = await start(**hosting(team=ONE_A_DAY, guardrails=guardrails))
    assert ((await turn(gateway, "x" * 100_000))["status"], log) == ("blocked", ["checking"])
    await gateway.call()
    assert (await turn(gateway, "x" * 100_000))["error"]["code"] == "rate_limit_exceeded"
    assert log == ["checking"]


async def test_an_input_that_is_too_large_for_an_empty_room_is_told_its_size(start):
    gateway = await start(**hosting(team={"max_stored": "20kB"}))
    message = (await gateway.send(TURNS, {"input": "x" * 30_000})).json["error"]["message"]
    assert re.search(r"take 0 of 20,000 bytes, and what it is now adding needs 3[01],\d{3} more", message)


@on_both_stores
async def test_a_full_team_can_read_resume_and_delete_but_not_add(start, provider, clock):
    config = hosting(team={"max_stored": "20kB"}, memory=True, questions=True)
    gateway = await start(session_retention="7d", max_stored="1MB", **config)
    remember = ("remember", {"fact": "Likes tea."})
    provider.will(says("y" * 30_000, ("ask_user", {"question": "Which?"})), calls(remember))
    assert (await turn(gateway, session="s", user="ada"))["status"] == "paused"
    assert await stored_bytes(gateway) > await gateway.metric("gateway_max_stored_bytes", team="a") == 20_000

    for fields in ({}, {"session": "s"}, {"stream": True}):
        refused = await gateway.send(TURNS, {"input": "Hi", **fields})
        assert (refused.status, refused.code, refused.headers["x-should-retry"]) == (
            429,
            "storage_full",
            "false",
        )
        assert "of 20,000 bytes" in refused.json["error"]["message"]
    assert (await resume(gateway, "s", answers="Red."))["status"] == "completed"
    assert "has no room" in heard(provider.seen[-1]).last_results[0]
    assert (await session(gateway, "s"))["transcript"][1]["content"] == "y" * 30_000
    assert (await turn(gateway, "x" * 30_000, key=OTHER_KEY))["status"] == "completed"

    await gateway.send("/v1/sessions/s", method="DELETE")
    assert await stored_bytes(gateway) == 0
    assert [(await gateway.send(TURNS, {"input": "x" * 12_000})).status for _ in range(2)] == [200, 429]
    clock.advance(7 * 86_400)
    assert (await gateway.send(TURNS, {"input": "x" * 12_000})).status == 200


@on_both_stores
async def test_turns_at_once_do_not_take_the_same_room(start):
    gateway = await start(max_stored="100kB", **hosting())
    sent = await asyncio.gather(*(gateway.send(TURNS, {"input": "x" * 20_000}) for _ in range(20)))
    assert sorted(each.status for each in sent) == [200] * 4 + [429] * 16
    assert 80_000 < await stored_bytes(gateway) < 100_000


@on_both_stores
async def test_a_memory_counts_once_until_it_is_deleted(start, provider):
    gateway = await start(**hosting(memory=True))
    provider.will(calls(*[("remember", {"fact": "Likes thé."})] * 2))
    await turn(gateway, session="s", user="ada lovelace")
    await gateway.send("/v1/sessions/s", method="DELETE")
    assert await stored_bytes(gateway) == 256 + 11
    await gateway.send("/v1/memories?user=ada%20lovelace", method="DELETE")
    assert await stored_bytes(gateway) == 0


@pytest.mark.parametrize("name", ["sqlite_3.sql", "redis_sessions_1.json"])
async def test_what_an_earlier_release_stored_is_counted(start, tmp_path, redis, name):
    gateway = await start(max_stored="5kB", **restore(name, tmp_path, redis), **hosting())
    contents = SqliteContents(tmp_path) if name.startswith("sqlite") else RedisContents(redis.url)
    fact = 256 + len("Likes tea.")
    assert await stored_bytes(gateway) == 1_024 + sum(map(len, contents.log("s"))) + fact
    assert (await gateway.send(TURNS, {"input": "Hi"})).code == "storage_full"
    await gateway.send("/v1/sessions/s", method="DELETE")
    assert await stored_bytes(gateway) == fact
    await start.stop()


async def test_what_an_earlier_release_deletes_in_a_rolling_deploy_is_given_back(start, redis):
    await turn(await start(store=redis.url, **hosting()), session="s")
    redis.client.delete(f"{PREFIX}session:a\ns", f"{PREFIX}log:a\ns", f"{PREFIX}used", f"{PREFIX}team:a")
    assert await stored_bytes(await start(store=redis.url, **hosting())) == 0
    await start.stop()


@on_both_stores
async def test_a_long_session_is_stored_in_short_pieces_and_read_whole(start, provider, contents):
    gateway = await start(**hosting({"add": {}}))
    text = 'naïve "\n😀 ' * 100_000
    provider.will(says(text, ("add", {"a": 1})))
    await turn(gateway, text, session="s")
    assert max(map(len, contents.log("s"))) <= 256 * 1024 + 1
    for stored in await asyncio.gather(*(session(gateway, "s") for _ in range(3))):
        assert [each["content"] for each in stored["transcript"]] == [text, text, "2", "Done."]
    await turn(gateway, session="s")
    assert heard(provider.seen[-1]).items[:2] == [("user", text), ("assistant", text)]
    await gateway.send("/v1/sessions/s", method="DELETE")
    assert (contents.log("s"), await stored_bytes(gateway)) == ([], 0)


@on_both_stores
async def test_a_long_write_that_a_crash_cut_short_is_passed_over(start, provider, contents):
    gateway = await start(**hosting())
    await turn(gateway, "One", session="s")
    whole = len(contents.log("s"))
    await turn(gateway, "x" * 600_000, session="s")
    contents.cut("s", whole + 2)
    await turn(gateway, "y" * 300_000, session="s")
    stored = (await session(gateway, "s"))["transcript"]
    assert [each["content"] for each in stored] == ["One", "Done.", "y" * 300_000, "Done."]


@pytest.mark.slow
@on_both_stores
async def test_readers_that_do_not_read_hold_up_no_other_team_and_never_get_half_a_session(start):
    gateway = await start(**hosting())
    await turn(gateway, "x" * 300_000, session="s", key=OTHER_KEY)
    for _ in range(3):
        await turn(gateway, "x" * 5 * 2**20, session="s")
    async with gateway.open("/v1/sessions/s") as unread:
        waiting = asyncio.create_task(gateway.send("/v1/sessions/s"))
        theirs = await gateway.send("/v1/sessions/s", key=OTHER_KEY)
        assert (len(theirs.json["transcript"]), waiting.done()) == (2, False)
        assert (await gateway.send("/v1/sessions/s", method="DELETE")).status == 200
        with pytest.raises(aiohttp.ClientError):
            await unread.read()
    assert (await waiting).status == 404


@pytest.mark.slow
async def test_twenty_reads_of_a_long_session_are_short_commands_and_fail_no_call(start, tmp_path):
    with Server(tmp_path, "client-output-buffer-limit normal 1mb 0 0") as redis:  # it cuts a longer reply
        gateway = await start(store=redis.url, org={"limits": {"requests": "1M/min"}}, **hosting())
        await turn(gateway, "x" * 2**21, session="s")
        reads = asyncio.gather(*(session(gateway, "s") for _ in range(20)))
        statuses = set()
        while not reads.done():
            statuses.update(await gateway.statuses(1, key=OTHER_KEY))
        assert statuses == {200}
        assert {len(each["transcript"][0]["content"]) for each in await reads} == {2**21}


@pytest.mark.slow
@on_both_stores
async def test_a_compacted_session_goes_on_from_its_checkpoint_as_it_would_from_its_start(
    start, provider, contents
):
    config = hosting({"add": {}}, memory=True, questions=True, retrieval={"python": f"{__name__}:found"})
    gateway = await start(models={"m": model(context_window=3_000)}, **config)

    async def converse(name, after_each):
        chance, prompts = random.Random(1), []

        async def serve(request, seen):
            got = heard(seen)
            prompts.append([item for item in got.items if item[0] not in ("call", "result")])
            if b"Summarise this conversation" in seen.body:
                return await says("Earlier things.")(request, seen)
            fact = ("remember", {"fact": f"Likes {chance.randrange(9)}."})
            uses = [("add", {"a": 1}), fact, ("ask_user", {"question": "Which?"})]
            uses = chance.sample(uses, chance.choice((0, 0, 1, 2)))
            return await says("word " * chance.randrange(1, 300), *uses)(request, seen)

        provider.otherwise = serve
        for number in range(30):
            result = await turn(gateway, f"Turn {number}", session=name, user=name)
            after_each()
            if result["pending"] and chance.random() < 0.5:
                await resume(gateway, name, answers="Red.")
                after_each()
            if number % 7 == 6:
                await gateway.send(f"/v1/memories?user={name}", method="DELETE")
        return prompts

    from_the_start = await converse("whole", lambda: contents.drop_checkpoint("whole"))
    assert await converse("s", lambda: None) == from_the_start
    assert "have been forgotten" in json.dumps(from_the_start)
    transcript = (await session(gateway, "s"))["transcript"]
    assert sum(each["role"] == "user" for each in transcript) == 30

    for position in range(len(contents.log("s")) * 2 // 3):
        contents.spoil("s", position)
    provider.otherwise = says("Done.")
    assert (await turn(gateway, session="s"))["status"] == "completed"


def found(ctx):
    return f"All about {ctx.input}."
