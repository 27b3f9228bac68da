"""Spend outlives the process."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from middleware import Rule
from middleware.layers import Budget
from middleware.store import EmbeddedStore, StoreError
from tests.support import wire
from tests.support.calls import Open
from tests.support.gateway import OTHER_KEY, served, until
from tests.support.ledger import rows
from tests.support.provider import HANG, stream

ONE_CALL = {"tokens": "50/month"}
SESSION = {"x-gateway-session": "s"}


@pytest.mark.parametrize("rule", [ONE_CALL, ONE_CALL | {"per": "session"}, ONE_CALL | {"models": ["m"]}])
async def test_spend_survives_a_restart_and_an_edit_of_the_rule(start, rule):
    gateway = await start(team={"budget": rule})
    await gateway.call(headers=SESSION, max_tokens=20)
    before = await gateway.usage()
    gateway = await start(
        team={"budget": [{"usd": "9/day"}, rule | {"name": "renamed", "tokens": "60/month"}]}
    )
    assert await gateway.usage() == before
    assert (await gateway.call(headers=SESSION, max_tokens=20)).code == "insufficient_quota"


@pytest.mark.slow
async def test_a_new_budget_counts_what_its_period_has_spent_already(start, clock):
    gateway = await start()
    await gateway.call()
    await gateway.call(model="alias")
    await gateway.call(key=OTHER_KEY)
    clock.advance(86_400)
    budgets = [{"tokens": "1k/day"}, {"tokens": "1k/week"}, {"tokens": "1k/month", "models": ["alias"]}]
    gateway = await start(org={"budget": {"tokens": "1k/month"}}, key={"budget": budgets})
    assert [each["spent"] for each in (await gateway.send("/v1/usage")).json["limits"]] == [90, 0, 60, 30]


@pytest.mark.slow
async def test_after_kill_9_spend_is_there_and_a_cut_off_call_is_charged_once(
    write_config, provider, tmp_path
):
    config = write_config(team={"budget": {"tokens": "1M/month", "per": "session"}})
    async with served("serve", "--config", config) as gateway:
        await gateway.call("messages")
        provider.will(stream(wire.events("messages")[0], HANG))
        async with gateway.open("/v1/messages", wire.request("messages", stream=True, max_tokens=100)):
            await until(
                lambda: rows(
                    tmp_path, "SELECT 1 FROM open_calls, usage WHERE CAST(expected AS TEXT) LIKE '%:100,%'"
                )
            )
            gateway.process.kill()
            await gateway.process.wait()
    for _ in range(2):
        async with served("serve", "--config", config) as gateway:
            usage = await gateway.usage()
            assert (usage["requests"], usage["output_tokens"], usage["held_tokens"]) == (2, 120, 0)
            assert usage["usd"] == pytest.approx(0.00022 + usage["estimated_usd"])
            spent = (await gateway.send("/v1/usage")).json["limits"][0]["spent"]
            assert spent == usage["input_tokens"] + usage["output_tokens"]


async def test_a_stop_charges_the_calls_that_it_cuts_off(start, provider):
    gateway = await start()
    provider.will(stream(HANG))
    call = asyncio.create_task(gateway.call())
    await until(lambda: provider.seen)
    usage = await (await start()).usage()
    assert (usage["requests"], usage["output_tokens"], usage["estimated_usd"] > 0) == (1, 0, True)
    await asyncio.gather(call, return_exceptions=True)


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "status"), [("refuse", 503), ("allow", 200)])
async def test_while_spend_cannot_be_saved_the_policy_decides_and_nothing_is_lost(
    start, tmp_path, policy, status
):
    gateway = await start(on_store_failure=policy)

    async def store_is(up):
        return await gateway.metric("gateway_store_up") == up

    rows(tmp_path, "ALTER TABLE usage RENAME TO away")
    await gateway.call()
    await until(lambda: store_is(0))
    got = await gateway.call()
    assert (got.status, (await gateway.send(f"{gateway.admin_url}/readyz")).status) == (status, status)
    assert status == 200 or (got.code, got.headers["retry-after"]) == ("store_unavailable", "1")
    rows(tmp_path, "ALTER TABLE away RENAME TO usage")
    await until(lambda: store_is(1))
    assert rows(tmp_path, "SELECT requests FROM usage") == [(2 if status == 200 else 1,)]


async def test_a_file_that_is_not_ours_or_is_newer_is_refused_and_left_alone(start, tmp_path):
    path = tmp_path / "scallion.db"
    await start()
    await start.stop()
    rows(tmp_path, "PRAGMA user_version = 99")
    for spoil, cause in [
        (lambda: None, "has format 99"),
        (lambda: rows(tmp_path, "PRAGMA application_id = 0"), "another program's database"),
        (lambda: path.write_text("not a database " * 100), "not a database"),
    ]:
        spoil()
        before = path.read_bytes()
        with pytest.raises(StoreError, match=cause):
            await start()
        assert path.read_bytes() == before


async def test_format_1_opens_whole(start, tmp_path, provider):
    with closing(sqlite3.connect(tmp_path / "scallion.db")) as connection:
        connection.executescript((Path(__file__).parent / "formats/sqlite_1.sql").read_text())
    gateway = await start(team={"budget": {"tokens": "1000/month", "per": "session"}})
    usage = await gateway.usage()
    assert (usage["requests"], usage["usd"], usage["estimated_usd"]) == (2, 0.00124, 0.00102)
    assert (await gateway.send("/v1/usage", headers=SESSION)).json["limits"][0]["spent"] == 140
    assert (await gateway.call("responses", previous_response_id="resp_1")).status == 200


async def test_old_objects_are_forgotten(start, clock):
    await (await start()).call("responses")
    for days, status in ((31, 200), (1, 404)):
        await start.stop()
        clock.advance(days * 86_400)
        await (await start()).call()
        assert (await (await start()).call("responses", previous_response_id="resp_1")).status == status


async def test_an_import_of_calls_with_no_team_counts_at_once_against_the_orgs_budget(clock):
    rules = [Rule(tokens="100/day")]
    async with EmbeddedStore(clock=clock) as source, EmbeddedStore(clock=clock) as target:
        await Open(Budget(source, rules), team="", key="", size=80).end()
        budget = Budget(target, rules)
        await Open(budget, team="", key="", size=10).end()
        records = [record async for page in source.export() for record in page]
        await target.take_in(await source.ledger_id(), records)
        (account,) = await target.read_counters(budget.limits.all)
        assert account.spent == 90
