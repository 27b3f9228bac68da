"""The ledger as the usage routes show it."""

from collections.abc import Iterable
from typing import Any

from middleware.rules import USD
from middleware.store.books import Totals
from middleware.store.counters import Account, Bucket, Counter
from middleware.store.hold import Hold
from middleware.store.ledger import Ledger
from middleware.store.periods import midnight, period_of
from middleware.usage import NANO


def org_usage(ledger: Ledger, teams: Iterable[str]) -> dict[str, Any]:
    """A team that has left the config is listed while it has spend this month."""
    month = period_of(ledger.today(), "month")
    holds: dict[str, list[Hold]] = {}
    for hold in ledger.holds:
        holds.setdefault(hold.entry[1], []).append(hold)
    totals = {team: ledger.books.totals(month, team) for team in (*teams, *ledger.books.teams())}
    return {
        "org": _usage(Totals.sum(totals.values()), ledger.holds),
        "teams": {team: _usage(each, holds.get(team, ())) for team, each in totals.items()},
    }


def own_usage(ledger: Ledger, team: str, key: str, counters: Iterable[Counter]) -> dict[str, Any]:
    month, now = period_of(ledger.today(), "month"), ledger.clock.now()
    holds = [hold for hold in ledger.holds if hold.entry[1] == team]
    return {
        "team": team,
        "key": key,
        "usage": _usage(
            ledger.books.totals(month, team, key), (each for each in holds if each.entry[2] == key)
        ),
        "team_usage": _usage(ledger.books.totals(month, team), holds),
        "limits": [_standing(counter, now) for counter in counters],
    }


def _usage(totals: Totals, holds: Iterable[Hold]) -> dict[str, Any]:
    held = [hold.held() for hold in holds]
    return {
        "requests": totals.requests,
        "input_tokens": totals.input_tokens,
        "output_tokens": totals.output_tokens,
        "cache_read_tokens": totals.cache_read_tokens,
        "cache_write_tokens": totals.cache_write_tokens,
        "usd": totals.cost / NANO,
        "estimated_usd": totals.estimated_cost / NANO,
        "held_tokens": sum(tokens for tokens, _ in held),
        "held_usd": sum(cost for _, cost in held) / NANO,
    }


def _standing(counter: Counter, now: int) -> dict[str, Any]:
    limit, rule = counter.limit, counter.limit.rule

    def shown(amount: int) -> float:
        return amount / NANO if limit.measure == USD else amount

    standing: dict[str, Any] = {
        "limit": limit.label,
        "kind": limit.kind,
        "amount": shown(limit.amount),
        "remaining": shown(counter.remaining(now)),
    }
    if isinstance(counter, Account):
        standing |= {
            "spent": shown(counter.spent),
            "held": shown(counter.held),
            "resets": midnight(counter.days.stop),
        }
    elif isinstance(counter, Bucket):
        standing["full_in_seconds"] = counter.standing(now)[1] / 1000
    options = {"models": list(rule.models), "per": rule.per, "shadow": rule.shadow}
    return standing | {name: value for name, value in options.items() if value}
