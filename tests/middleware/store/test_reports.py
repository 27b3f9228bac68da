"""One team's report or export costs the same whatever other teams have stored."""

from datetime import date, timedelta

from middleware.limits.periods import day_of
from middleware.store import EmbeddedStore, RedisStore
from middleware.store.transfer import ObjectRecord, SessionRecord, UsageRecord
from tests.support.gateway import ADMIN_KEY
from tests.support.servers import on_both_stores

TODAY = date(2030, 1, 15)
YEAR = range(day_of(TODAY) - 365, day_of(TODAY) + 1)


def records_of(team, count):
    records = []
    for number in range(count):
        day = TODAY - timedelta(number % 365)
        records += [
            UsageRecord(day, team, f"k{number // 365}", "m", 1, 2, 3, 0, 0, 4, 0),
            SessionRecord("org  tokens/month", f"{team} session {number}", date(2030, 2, 1), 5),
            ObjectRecord(f"{team}-{number}", team, "p", TODAY),
        ]
    return records


async def work_for_one_team(store, work_so_far):
    await anext(store.export("nobody"))  # so that all is saved
    before = work_so_far()
    rows = [row async for page in store.usage(YEAR, "b") for row in page]
    records = [record async for page in store.export("b") for record in page]
    assert ([team for (_, team, _, _), _ in rows], len(records)) == (["b"] * 20, 60)
    return work_so_far() - before


async def test_a_teams_report_and_export_read_only_its_rows(clock):
    store = EmbeddedStore(clock=clock)
    steps = []
    await store.database.run(lambda connection: connection.set_progress_handler(lambda: steps.append(1), 10))
    await store.take_in("x", records_of("b", 20))
    alone = await work_for_one_team(store, lambda: len(steps))
    await store.take_in("x", [*records_of("a", 400), *records_of("bb", 400)])
    assert await work_for_one_team(store, lambda: len(steps)) < 1.2 * alone


@on_both_stores
async def test_a_report_of_many_pages_is_whole_and_in_order(start, store_url, tmp_path, clock):
    records = [*records_of("b", 1100)[::3], *records_of("a", 30)[::3]]
    store = (
        RedisStore(store_url, clock=clock)
        if store_url
        else EmbeddedStore(tmp_path / "scallion.db", clock=clock)
    )
    async with store:
        await store.take_in("x", records)
    gateway = await start()
    url = f"{gateway.admin_url}/admin/usage/report?from=2029-01-01&by=day,key"
    for query, teams in (("", "ab"), ("&team=b", "b")):
        rows = (await gateway.send(url + query, key=ADMIN_KEY)).json["rows"]
        expected = sorted((str(each.day), each.team, each.key) for each in records if each.team in teams)
        assert [(row["day"], row["team"], row["key"]) for row in rows] == expected
