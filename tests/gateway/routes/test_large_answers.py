"""The admin listener's answers that grow with the number of teams, and the shares of what teams fill."""

import asyncio
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from gateway.runtime.webhooks import ApprovalAnnouncer, WebhookClient
from gateway.telemetry.pacing import SharedRefresh
from middleware import ModelCall, Usage
from tests.support.gateway import OTHER_KEY, served, until
from tests.support.oversight import SECRET, admin, audited, guarded
from tests.support.provider import reply
from tests.support.servers import on_both_stores, on_redis

TEAMS = {f"t{number}": {"budget": {"usd": "1/day"}} for number in range(250)}
ODD_NAME = 'wild-{0} "quoted" \\ é'


def samples_in(text):
    """Less those that change by themselves."""
    return {
        (family.type, family.documentation, sample.name, *sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
        if not family.name.startswith(("process_", "gateway_event_loop"))
    }


def count_a_call(gateway, team):
    call = ModelCall()
    call.usage = Usage(input_tokens=3, output_tokens=12_345_678)
    gateway.app.services.metrics.count(call, team, "m", None)


async def scrape(gateway, **options):
    return await gateway.send(f"{gateway.admin_url}/metrics", key=None, **options)


async def test_a_large_scrape_says_what_prometheus_client_would(gateway):
    await gateway.call(model=ODD_NAME, stream=True)
    for team in TEAMS:
        count_a_call(gateway, team)
    got, head = await scrape(gateway), await scrape(gateway, method="HEAD")
    assert samples_in(got.body) == samples_in(generate_latest(gateway.app.registry))
    assert await gateway.metric("gateway_time_to_first_token_seconds_count", model=ODD_NAME) == 1
    assert (got.headers["transfer-encoding"], head.status, head.body) == ("chunked", 200, b"")


async def test_the_loop_runs_and_new_series_appear_while_scrapes_are_made(gateway):
    for team in TEAMS:
        count_a_call(gateway, team)
    scrapes = asyncio.gather(*(scrape(gateway) for _ in range(3)))
    added = 0
    while not scrapes.done():
        added += 1
        count_a_call(gateway, f"new{added % 300}")
        await asyncio.sleep(0)
    for got in await scrapes:
        names = [key[2] for key in samples_in(got.body)]
        # The later metric has teams that the earlier has not, so the loop ran between the two.
        assert names.count("gateway_cost_usd_total") > names.count("gateway_requests_total") >= len(TEAMS)


@on_both_stores
async def test_every_budget_is_listed_and_has_its_gauge(start):
    gateway = await start(teams=TEAMS)
    await admin(gateway, "budgets/grants", {"team": "t249", "usd": 2, "reason": "A launch"})
    budgets = (await admin(gateway, "budgets")).json["budgets"]
    assert [(each["team"], each["amount"]) for each in budgets] == [
        (team, 3 if team == "t249" else 1) for team in TEAMS
    ]
    assert await gateway.metric("gateway_budget_remaining_ratio") == len(TEAMS)


@on_redis
async def test_workers_large_scrapes_are_added_up(write_config):
    teams = {name: team | {"keys": {"k": {"secret": f"secret-{name}"}}} for name, team in TEAMS.items()}
    async with served("serve", "--config", write_config(teams=teams, workers=2, access_log=False)) as gateway:
        await asyncio.gather(*(gateway.call(key=f"secret-{name}") for name in [*TEAMS, "t0"]))
        name = "gateway_request_duration_seconds_bucket"
        for samples in await asyncio.gather(*(gateway.samples(name, le="+Inf") for _ in range(2))):
            assert {each.labels["team"]: each.value for each in samples} == dict.fromkeys(TEAMS, 1) | {
                "t0": 2
            }


async def test_those_who_wait_together_share_a_refresh_that_began_after_they_came():
    runs = []

    async def work():
        runs.append(len(runs))
        await asyncio.sleep(0)

    refresh = SharedRefresh(work)
    await asyncio.gather(*(refresh() for _ in range(5)))
    assert runs == [0, 1]


async def test_one_team_cannot_take_all_the_labels_of_models(start, monkeypatch):
    monkeypatch.setattr("middleware.layers.metrics.MAX_LEARNED_MODELS", 4)
    gateway = await start()
    for number in range(5):
        await gateway.call(model=f"wild-a{number}")
    await gateway.call(model="wild-b", key=OTHER_KEY)
    labels = [each.labels["model"] for each in await gateway.samples("gateway_requests_total")]
    assert labels == ["wild-a0", "wild-a1", "other", "wild-b"]


@pytest.mark.slow
async def test_one_team_cannot_fill_the_audit_logs_queue(start, redis, monkeypatch):
    monkeypatch.setattr("middleware.governance.audit.MAX_UNSTORED", 6)
    gateway = await start(store=redis.url, on_store_failure="allow", **guarded())
    redis.do("CONFIG", "SET", "maxmemory", 1)
    await gateway.statuses(8, prompt=SECRET)
    await gateway.call(prompt=SECRET, key=OTHER_KEY)
    redis.do("CONFIG", "SET", "maxmemory", 0)
    await until(lambda: audited(gateway))
    assert await audited(gateway, "team") == [("a",)] * 3 + [("b",)]
    assert await gateway.metric("gateway_audit_dropped_total") == 5


async def test_one_team_cannot_keep_anothers_approvals_from_being_announced(provider, clock, monkeypatch):
    monkeypatch.setattr("gateway.runtime.webhooks._MAX_PENDING_ANNOUNCEMENTS", 4)
    monkeypatch.setattr("gateway.runtime.webhooks.view_of", lambda approval: {"team": approval.team})
    client = WebhookClient()
    announcer = ApprovalAnnouncer(client, url=f"{provider.url}/hook", headers={}, clock=clock)
    provider.otherwise = reply({})
    for number, team in enumerate("aaaaab"):
        announcer.announce(SimpleNamespace(id=f"apr_{number}", team=team))
    await announcer.close()
    await client.close()
    assert sorted(each.json["team"] for each in provider.seen) == ["a", "a", "b"]
