"""Shows where each budget stands, and tops one up. A grant lasts until its budget's period ends."""

import secrets
from decimal import Decimal
from typing import Any, NamedTuple

from gateway.auth.entries import Grant
from gateway.auth.issued_keys import MAX_GRANTS
from gateway.http.parameters import require_known
from gateway.http.router import Role, Route
from gateway.routes.admin.incoming import AdminRequest
from gateway.routes.reports import standing_of
from gateway.telemetry.pacing import Pacer
from middleware.errors import invalid
from middleware.limits.counter_set import grant_names
from middleware.limits.counters import Counter
from middleware.limits.periods import date_of, period_of
from middleware.limits.rules import USD, Limit, LimitIndex
from middleware.request import Request
from middleware.store.base import Store
from middleware.units import parse_positive_count, parse_price
from middleware.usage import NANO, format_usd

_MAX_REASON = 2_000
_MAX_AMOUNT = 10**15
"""Redis counts exactly to nine times this."""


class _Amount(NamedTuple):
    units: int
    """Nano-dollars or tokens."""
    in_dollars: bool

    def __str__(self) -> str:
        return format_usd(self.units) if self.in_dollars else f"{self.units:,} tokens"


async def list_budgets(request: AdminRequest) -> None:
    services = request.services
    await services.issued_keys.catch_up()
    # All are read before the answer begins, so that a fault of the store can still be told as one.
    counters = await read_whole_budgets(services.store, services.budgets, services.pacer)
    standings = (_standing(services.store, counter) for counter in counters)
    await request.send_list("budgets", services.pacer.parts(standings))


async def grant(request: AdminRequest) -> dict[str, Any]:
    """Raises the budgets of the org, a team or a key that are in the amount's unit, or the one named."""
    services = request.services
    body = await request.body()
    require_known(body, "team", "key", "usd", "tokens", "limit", "reason")
    team = body.get("team", "", str)
    key = body.get("key", "", str)
    label = body.get("limit", "", str)
    reason = body.get("reason", "", str)
    if not reason.strip() or len(reason) > _MAX_REASON:
        raise invalid(f"The field `reason` is required, with at most {_MAX_REASON:,} characters.")
    # An empty `team` is more likely a script's slip than a wish to raise the org's budget.
    is_for_the_org = not key and body.get("team") is None
    if not is_for_the_org and team not in services.config.teams:
        raise invalid("The field `team` must name a team of the config. Leave it out for the org's budget.")
    amount = _amount_in(body)

    await services.issued_keys.catch_up()
    chosen = _choose(services.budgets, team=team, key=key, label=label, amount=amount)
    today = services.store.ledger.today()
    in_force = [entry for entry in services.issued_keys.grants if not entry.has_lapsed(date_of(today))]
    if len(in_force) >= MAX_GRANTS:
        raise invalid(f"{MAX_GRANTS:,} grants are in force, which is the most.")
    period_ends = {}
    for budget in chosen:
        name_of_all_alike, own_name = grant_names(budget)
        name = own_name if label else name_of_all_alike
        period_ends[name] = date_of(period_of(today, budget.period).stop)
    entry = Grant(id=f"grant_{secrets.token_hex(8)}", amount=amount.units, budgets=period_ends)
    description = f"{amount} for {', '.join(budget.label for budget in chosen)}: {reason}"
    await services.issued_keys.register.put(
        entry, "budget.granted", by=request.by, team=team, key=key, reason=description
    )
    counters = await services.store.read_counters(chosen)
    return {"id": entry.id, "budgets": [_standing(services.store, counter) for counter in counters]}


async def read_whole_budgets(store: Store, index: LimitIndex, pacer: Pacer) -> list[Counter]:
    """The counters of the budgets that `_is_whole`. Raises `StoreError`."""
    counters: list[Counter] = []
    # An owner's budgets are read together, since a store tells those that are alike apart by their order.
    async for owners in pacer.parts(index.by_owner):
        counters += await store.read_counters([limit for own in owners for limit in own if _is_whole(limit)])
    return counters


def _is_whole(budget: Limit) -> bool:
    """Whether it binds, and has one account rather than one for each session."""
    return not budget.rule.per and not budget.rule.shadow


def _choose(index: LimitIndex, *, team: str, key: str, label: str, amount: _Amount) -> list[Limit]:
    own = [each for each in index.all if each.rule.team == team and each.rule.key == key and _is_whole(each)]
    chosen = [budget for budget in own if (budget.measure == USD) == amount.in_dollars]
    if label:
        chosen = [budget for budget in chosen if budget.label == label]
    if not chosen:
        labels = ", ".join(budget.label for budget in own) or "none"
        unit = "dollars" if amount.in_dollars else "tokens"
        raise invalid(f"There is no such budget in {unit}. Its budgets are: {labels}.")
    return chosen


def _standing(store: Store, counter: Counter) -> dict[str, Any]:
    budget = counter.limit
    about = {"team": budget.rule.team, "key": budget.rule.key, "unit": budget.unit, "period": budget.period}
    return standing_of(counter, store.ledger.clock.now()) | about


def _amount_in(body: Request) -> _Amount:
    usd = body.get("usd", None, str | int | float)
    tokens = body.get("tokens", None, str | int | float)
    if (usd is None) == (tokens is None):
        raise invalid("Give either `usd` or `tokens`.")
    try:
        if usd is None:
            amount = _Amount(parse_positive_count(_as_text(tokens)), in_dollars=False)
        else:
            amount = _Amount(round(parse_price(_as_text(usd)) * NANO), in_dollars=True)
    except ValueError as error:
        raise invalid(f"The amount is not valid: {error}.") from None
    if not 0 < amount.units <= _MAX_AMOUNT:
        raise invalid("The amount must be above zero, and tokens at most a quadrillion.")
    return amount


def _as_text(amount: str | float) -> str:
    """A number is written without an exponent, as the parsers of units take it."""
    return amount if isinstance(amount, str) else format(Decimal(str(amount)), "f")


ROUTES = [
    Route("GET", "/admin/budgets", list_budgets, Role.VIEWER),
    Route("POST", "/admin/budgets/grants", grant, Role.ADMIN),
]
