"""Where each budget stands, and topping one up."""

import secrets
from collections.abc import Collection
from decimal import Decimal
from typing import Any

from gateway.auth.issued_keys import MAX_ENTRIES, Grant, IssuedKeys
from gateway.http.parameters import require_known
from gateway.routes.reports import standing_of
from middleware import Request
from middleware.errors import invalid
from middleware.limits.counter_set import grant_names
from middleware.limits.periods import date_of, period_of
from middleware.limits.rules import USD, Limit, LimitIndex
from middleware.store.base import Store
from middleware.units import parse_positive_count, parse_price
from middleware.usage import NANO, format_usd

_MAX_REASON = 2_000
_MAX_AMOUNT = 10**15
"""Redis counts exactly to nine times this."""


class BudgetRoutes:
    def __init__(
        self, budgets: LimitIndex, teams: Collection[str], store: Store, register: IssuedKeys
    ) -> None:
        self._budgets, self._teams, self._store, self._register = budgets, teams, store, register

    async def listing(self) -> dict[str, Any]:
        await self._register.catch_up()
        return {"budgets": await self._standings(whole_budgets(self._budgets))}

    async def grant(self, body: Request, by: str) -> dict[str, Any]:
        require_known(body, "team", "key", "usd", "tokens", "limit", "reason")
        team, key, label, reason = (body.get(name, "", str) for name in ("team", "key", "limit", "reason"))
        if not reason.strip() or len(reason) > _MAX_REASON:
            raise invalid(f"The field `reason` is required, with at most {_MAX_REASON:,} characters.")
        if (team or key or body.raw("team") == b'""') and team not in self._teams:
            raise invalid(
                "The field `team` must name a team of the config. Leave it out for the org's budget."
            )
        amount, in_dollars = _amount_in(body)
        await self._register.catch_up()
        own = [
            each for each in whole_budgets(self._budgets) if (each.rule.team, each.rule.key) == (team, key)
        ]
        chosen = [each for each in own if (each.measure == USD) == in_dollars and label in ("", each.label)]
        if not chosen:
            labels = ", ".join(each.label for each in own) or "none"
            unit = "dollars" if in_dollars else "tokens"
            raise invalid(f"There is no such budget in {unit}. Its budgets are: {labels}.")
        today = self._store.ledger.today()
        for old in [each for each in self._register.grants if max(each.budgets.values()) < date_of(today)][
            :10
        ]:
            await self._register.write(old.place, None)
        if len(self._register.grants) >= MAX_ENTRIES:
            raise invalid(f"{MAX_ENTRIES:,} grants are in force, which is the most.")
        periods = {
            grant_names(each)[bool(label)]: date_of(period_of(today, each.period).stop) for each in chosen
        }
        grant = Grant(id=f"grant_{secrets.token_hex(8)}", amount=amount, budgets=periods)
        shown = format_usd(amount) if in_dollars else f"{amount:,} tokens"
        said = f"{shown} for {', '.join(each.label for each in chosen)}: {reason}"
        await self._register.write(
            grant.place, grant, "budget.granted", by=by, team=team, key=key, reason=said
        )
        return {"id": grant.id, "budgets": await self._standings(chosen)}

    async def _standings(self, limits: list[Limit]) -> list[dict[str, Any]]:
        now = self._store.ledger.clock.now()
        return [
            standing_of(counter, now)
            | {"team": limit.rule.team, "key": limit.rule.key, "unit": limit.unit, "period": limit.period}
            for limit, counter in zip(limits, await self._store.standings(limits), strict=True)
        ]


def whole_budgets(index: LimitIndex) -> list[Limit]:
    """Those that have one account, and that bind."""
    return [limit for limit in index.all if not limit.rule.per and not limit.rule.shadow]


def _amount_in(body: Request) -> tuple[int, bool]:
    usd, tokens = (body.get(name, None, str | int | float) for name in ("usd", "tokens"))
    if (usd is None) == (tokens is None):
        raise invalid("Give either `usd` or `tokens`.")
    given = tokens if usd is None else usd
    text = given if isinstance(given, str) else format(Decimal(str(given)), "f")
    try:
        amount = parse_positive_count(text) if usd is None else round(parse_price(text) * NANO)
    except ValueError as error:
        raise invalid(f"The amount is not valid: {error}.") from None
    if not 0 < amount <= _MAX_AMOUNT:
        raise invalid("The amount must be above zero, and tokens at most a quadrillion.")
    return amount, usd is not None
