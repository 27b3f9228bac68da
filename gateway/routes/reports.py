"""The ledger as the usage routes show it. The field names are public, and money is in dollars."""

from collections.abc import Iterable, Sequence
from typing import Any

from middleware.identity import Identity
from middleware.limits.counters import Account, Bucket, Counter
from middleware.limits.daily_usage import Totals
from middleware.limits.periods import midnight
from middleware.limits.rules import USD, Limit
from middleware.store.base import Report, Store
from middleware.usage import NANO


async def org_usage(store: Store, teams: Iterable[str]) -> dict[str, Any]:
    """This month's usage. A team that has left the config is listed while it has spend this month."""
    names = dict.fromkeys((*teams, *await store.teams()))
    reports = await store.month_to_date([(name, None) for name in names])
    org = Report(
        Totals.sum(report.totals for report in reports),
        sum(report.held_tokens for report in reports),
        sum(report.held_cost for report in reports),
    )
    by_team = {name: _usage(report) for name, report in zip(names, reports, strict=True)}
    return {"org": _usage(org), "teams": by_team}


async def own_usage(
    store: Store, identity: Identity, limits: Sequence[Limit], partition: str
) -> dict[str, Any]:
    """This month's usage of a key and of its team, and where each of these limits stands."""
    of_key, of_team = await store.month_to_date([(identity.team, identity.key), (identity.team, None)])
    counters = await store.read_counters(limits, partition)
    return {
        "team": identity.team,
        "key": identity.key,
        "usage": _usage(of_key),
        "team_usage": _usage(of_team),
        "limits": [standing_of(counter, store.ledger.clock.now()) for counter in counters],
    }


def _usage(report: Report) -> dict[str, Any]:
    return counts_of(report.totals) | {"held_tokens": report.held_tokens, "held_usd": report.held_cost / NANO}


def counts_of(totals: Totals) -> dict[str, Any]:
    return {
        "requests": totals.requests,
        "input_tokens": totals.input_tokens,
        "output_tokens": totals.output_tokens,
        "cache_read_tokens": totals.cache_read_tokens,
        "cache_write_tokens": totals.cache_write_tokens,
        "usd": totals.cost / NANO,
        "estimated_usd": totals.estimated_cost / NANO,
    }


def standing_of(counter: Counter, now: int) -> dict[str, Any]:
    """How much of one limit is left."""
    limit = counter.limit
    rule = limit.rule

    def shown(amount: int) -> float:
        return amount / NANO if limit.measure == USD else amount

    standing: dict[str, Any] = {
        "limit": limit.label,
        "kind": limit.kind,
        "amount": shown(counter.amount),
        "remaining": shown(counter.remaining(now)),
    }
    if isinstance(counter, Account):
        standing |= {
            "spent": shown(counter.spent),
            "held": shown(counter.held),
            "resets": midnight(counter.days.stop),
        }
        if counter.amount != limit.amount:
            standing["granted"] = shown(counter.amount - limit.amount)
    elif isinstance(counter, Bucket):
        _, full_in_ms = counter.remaining_and_reset(now)
        standing["full_in_seconds"] = full_in_ms / 1000
    options = {"models": list(rule.models), "per": rule.per, "shadow": rule.shadow}
    return standing | {name: value for name, value in options.items() if value}
