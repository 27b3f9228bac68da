"""Usage for a range of days, added up by day, team, key or model."""

from collections.abc import Mapping
from datetime import date
from typing import Any

from gateway.routes.reports import counts_of
from middleware.errors import invalid
from middleware.limits.daily_usage import Totals
from middleware.limits.periods import date_of, day_of, earliest_kept_day, period_of
from middleware.store.base import Store

GROUPS = ("day", "team", "key", "model")
_MAX_ROWS = 200_000


async def usage_report(store: Store, query: Mapping[str, str]) -> dict[str, Any]:
    today = store.ledger.today()
    last = _day_in(query, "to", today)
    first = _day_in(query, "from", period_of(last, "month").start)
    if first > last:
        raise invalid("`from` is after `to`.")
    if not (asked := set(query.get("by", "team").split(","))) <= set(GROUPS):
        raise invalid(f"`by` is one or more of {', '.join(GROUPS)}, with commas between.")
    # A key's name is its team's own.
    places = [at for at, name in enumerate(GROUPS) if name in asked or (name == "team" and "key" in asked)]
    sums: dict[tuple[Any, ...], Totals] = {}
    team = query.get("team")
    async for page in store.usage(range(max(first, earliest_kept_day(today)), min(last, today + 1) + 1)):
        for entry, totals in page:
            if team in (None, entry[1]):
                group = tuple([entry[at] for at in places])
                sums[group] = Totals.sum((sums[group], totals)) if group in sums else totals
        if len(sums) > _MAX_ROWS:
            raise invalid(f"This report has more than {_MAX_ROWS:,} rows. Ask for fewer days or one team.")
    by = [GROUPS[at] for at in places]
    rows = [dict(zip(by, group, strict=True)) | counts_of(sums[group]) for group in sorted(sums)]
    for row in rows if "day" in by else ():
        row["day"] = date_of(row["day"])
    return {"from": date_of(first), "to": date_of(last), "by": by, "rows": rows}


def _day_in(query: Mapping[str, str], name: str, default: int) -> int:
    try:
        day = day_of(date.fromisoformat(query[name])) if name in query else default
        period_of(day, "month")
    except (ValueError, OverflowError):
        raise invalid(f"`{name}` is a date such as 2030-01-31.") from None
    return day
