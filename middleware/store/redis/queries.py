"""Reads and imports into the ledger in Redis, beside the batches.

A script holds up every replica while it runs, so whatever can be large goes in small parts. Lua's numbers
arrive as floats.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from middleware.limits.counters import Counter
from middleware.limits.daily_usage import Totals, UsageKey
from middleware.limits.periods import date_of, day_of, earliest_kept_day
from middleware.store.base import Ownership, Payer, Report
from middleware.store.redis.batcher import Batcher
from middleware.store.redis.specs import mirror, scope_of, specs_of
from middleware.store.transfer import ByOrigin, ObjectRecord, Record, SessionRecord, UsageRecord, by_origin

# How many of each go in one script.
_OBJECTS_AT_ONCE = 500
_COUNTERS_AT_ONCE = 100
_PAYERS_AT_ONCE = 50
_PAGES_AT_ONCE = 50
_RECORDS_AT_ONCE = 200

_FAR_FUTURE_DAY = 10**6
_CURSOR_AT_START_AND_END = "0"

Item = TypeVar("Item")


class _UsageRow(NamedTuple):
    usage_key: UsageKey
    totals: Totals
    imported: ByOrigin

    @property
    def day(self) -> int:
        day, _, _, _ = self.usage_key
        return day


class LedgerQueries:
    """Each method raises `StoreError`, and knows nothing of what this replica has yet to send."""

    def __init__(self, batcher: Batcher) -> None:
        self._query = batcher.query
        self._clock = batcher.ledger.clock

    async def owners_of(self, objects: Sequence[str]) -> set[Ownership]:
        owners: set[Ownership] = set()
        for part in _in_parts(objects, _OBJECTS_AT_ONCE):
            owners.update(map(tuple, await self._query("owners", part)))
        return owners

    async def refresh(self, counters: Sequence[Counter]) -> None:
        """Sets this process's counters to where they stand in Redis."""
        specs_of(counters)  # all together first, so that counters in different parts get different names
        for part in _in_parts(counters, _COUNTERS_AT_ONCE):
            readings = await self._query("read_counters", specs_of(part))
            mirror(part, readings, self._clock.now())

    async def teams_near(self, days: range) -> list[str]:
        """The teams that have a page of usage with any of these days. They may have no usage on those."""
        teams = set()
        for page in await self._page_names(days[0], days[-1], "team"):
            _, _, team = page.split("\n", 2)
            teams.add(team)
        return sorted(teams)

    async def reports(self, payers: Sequence[Payer], days: range) -> list[Report]:
        held_tokens: dict[Payer, int] = defaultdict(int)
        held_cost: dict[Payer, int] = defaultdict(int)
        for team, key, tokens, cost in await self._query("held"):
            for payer in ((team, key), (team, None)):
                held_tokens[payer] += int(tokens)
                held_cost[payer] += int(cost)
        reports = []
        for part in _in_parts(payers, _PAYERS_AT_ONCE):
            scopes = [scope_of(team, key) for team, key in part]
            rows = await self._query("totals", scopes, days.start, days.stop)
            for payer, row in zip(part, rows, strict=True):
                reports.append(Report(_totals(row), held_tokens[payer], held_cost[payer]))
        return reports

    async def usage(self, days: range) -> AsyncIterator[list[tuple[UsageKey, Totals]]]:
        async for rows in self._usage_rows(days.start, days.stop - 1):
            yield [(row.usage_key, row.totals) for row in rows if row.day in days]

    async def export(self, today: int) -> AsyncIterator[list[Record]]:
        """Every record that hasn't expired, a page at a time."""
        first_day = earliest_kept_day(today)
        async for usage_rows in self._usage_rows(first_day, _FAR_FUTURE_DAY):
            usage_rows.sort(key=lambda row: row.usage_key)
            yield [UsageRecord.of(*row) for row in usage_rows if row.day >= first_day]
        async for rows in self._scan("scan", "session_spend"):
            yield _session_records(rows, today)
        async for rows in self._scan("scan", "owners"):
            yield _object_records(rows)

    async def import_records(self, source: str, records: Sequence[Record]) -> bool:
        """Adds what Redis lacks of records from the ledger `source`. False if it finds no ledger there."""
        for part in _in_parts(records, _RECORDS_AT_ONCE):
            usage: list[object] = []
            sessions: list[object] = []
            owners: list[object] = []
            for record in part:
                if isinstance(record, ObjectRecord):
                    owners.append((record.id, record.team, record.provider, day_of(record.day)))
                    continue
                row = (record.row_key, by_origin(record.amounts, record.imported, source))
                if isinstance(record, UsageRecord):
                    usage.append(row)
                else:
                    sessions.append(row)
            if not await self._query("take_in", usage, sessions, owners):
                return False
        return True

    async def _usage_rows(self, first_day: int, last_day: int) -> AsyncIterator[list[_UsageRow]]:
        """The rows of every page that has any of these days. So some are of other days."""
        pages = sorted(await self._page_names(first_day, last_day, "key"))
        for part in _in_parts(pages, _PAGES_AT_ONCE):
            rows = []
            for usage_key, totals, imported in await self._query("rows", part):
                rows.append(_UsageRow(tuple(usage_key), _totals(totals), imported or {}))
            yield rows

    async def _page_names(self, first_day: int, last_day: int, scope_kind: str) -> set[str]:
        names = set()  # a scan can give a name twice
        async for found in self._scan("pages", first_day, last_day, scope_kind):
            names.update(found)
        return names

    async def _scan(self, operation: str, *arguments: object) -> AsyncIterator[list[Any]]:
        """Repeats an operation whose last argument is one of Redis's cursors, until that has come round."""
        cursor = _CURSOR_AT_START_AND_END
        while True:
            cursor, found = await self._query(operation, *arguments, cursor)
            yield found
            if cursor == _CURSOR_AT_START_AND_END:
                return


def _session_records(rows: list[Any], today: int) -> list[Record]:
    records: list[Record] = []
    for (budget, partition, end_day), spent, imported in rows:
        if end_day > today:
            records.append(SessionRecord.of((budget, partition, end_day), int(spent), imported or {}))
    return records


def _object_records(rows: list[Any]) -> list[Record]:
    records: list[Record] = []
    for name, owners in rows:
        for team, provider, day in owners:
            records.append(ObjectRecord(id=name, team=team, provider=provider, day=date_of(day)))
    return records


def _in_parts(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    for start in range(0, len(items), size):
        yield items[start : start + size]


def _totals(row: Sequence[float]) -> Totals:
    return Totals(*map(int, row))
