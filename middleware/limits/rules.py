"""Rules as people state them, and the single limits that they come to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final, Literal

from msgspec import Struct

from middleware import units
from middleware.patterns import matches_any

CALLS: Final = 0
TOKENS: Final = 1
INPUT_TOKENS: Final = 2
OUTPUT_TOKENS: Final = 3
TOTAL_TOKENS: Final = 4
USD: Final = 5
"""Measures: the positions in a tuple of what a call holds or used."""

TOKEN_MEASURES = {
    "tokens": TOKENS,
    "input_tokens": INPUT_TOKENS,
    "output_tokens": OUTPUT_TOKENS,
    "total_tokens": TOTAL_TOKENS,
}
_MEASURES = {"requests": CALLS, "concurrency": CALLS, "tool_calls": CALLS, "usd": USD, **TOKEN_MEASURES}

Kind = Literal["rate", "concurrency", "budget"]


class Rule(Struct, frozen=True, kw_only=True):
    """Binds the org; with `team`, that team; with `key` as well, that key."""

    team: str = ""
    key: str = ""
    name: str = ""
    models: Sequence[str] = ()
    per: Literal["session"] | None = None
    shadow: bool = False
    enforce: Literal["estimate", "strict"] = "estimate"

    requests: str | None = None
    concurrency: int | None = None
    tokens: str | None = None
    input_tokens: str | None = None
    output_tokens: str | None = None
    total_tokens: str | None = None
    usd: str | None = None
    tool_calls: str | None = None

    def __post_init__(self) -> None:
        if self.key and not self.team:
            raise ValueError("a rule for a key needs its team")
        if isinstance(self.models, str):
            raise ValueError("`models` is a list of names")
        if self.per not in (None, "session"):
            raise ValueError("`per` can only be session")
        if self.enforce not in ("estimate", "strict"):
            raise ValueError("`enforce` is estimate or strict")


class Limit:
    """One amount of one unit, for one scope."""

    def __init__(
        self, rule: Rule, kind: Kind, unit: str, amount: int, period: str = "", provider: str = ""
    ) -> None:
        self.rule = rule
        self.kind = kind
        self.unit = unit
        self.measure = _MEASURES[unit]
        self.amount = amount
        self.period = period
        self.strict = rule.enforce == "strict"
        self.scope = "key" if rule.key else "team" if rule.team else "org"
        self.depth = bool(rule.team) + bool(rule.key) + 3 * bool(rule.per)
        """The more, the fewer calls it binds."""
        self.owner = f"{rule.team}/{rule.key}" if rule.key else rule.team
        if provider:
            self.scope, self.owner = "provider", provider
        what = f"{unit}/{period}" if period else unit
        self.label = ":".join(part for part in (self.scope, self.owner, what, rule.name) if part)
        self.stored_name = " ".join((self.scope, self.owner, what, *sorted(rule.models)))
        """Leaves out the amount and the name, so that editing either keeps the spend."""

    def covers(self, model: str) -> bool:
        return not self.rule.models or matches_any(self.rule.models, model)


def rate_limits(rule: Rule, provider: str = "") -> Iterator[Limit]:
    if rule.usd is not None or rule.enforce == "strict":
        raise ValueError("`usd` and `enforce` belong in a budget, not in a rate limit")
    for unit, text in _amounts(rule):
        if unit == "concurrency":
            yield Limit(rule, "concurrency", unit, units.parse_positive_count(text), provider=provider)
        else:
            yield Limit(rule, "rate", unit, *units.parse_rate(text), provider)


def budgets(rule: Rule) -> Iterator[Limit]:
    if rule.requests is not None or rule.concurrency is not None or rule.tool_calls is not None:
        raise ValueError("`requests`, `tool_calls` and `concurrency` belong in a rate limit, not in a budget")
    for unit, text in _amounts(rule):
        parse = units.parse_usd_budget if unit == "usd" else units.parse_token_budget
        yield Limit(rule, "budget", unit, *parse(text))


def _amounts(rule: Rule) -> list[tuple[str, str]]:
    amounts = [(unit, str(value)) for unit in _MEASURES if (value := getattr(rule, unit)) is not None]
    if not amounts:
        raise ValueError("the rule limits nothing: give it an amount")
    return amounts


class LimitIndex:
    """Finds the limits on a call in a time that doesn't grow with the number of teams."""

    def __init__(self, limits: Iterable[Limit]) -> None:
        self.on_change: list[Callable[[], None]] = []
        self._by_owner: dict[tuple[str, str], list[Limit]] = {}
        self.change(added=limits)

    @property
    def all(self) -> list[Limit]:
        return [limit for limits in self._by_owner.values() for limit in limits]

    def change(self, added: Iterable[Limit] = (), removed: Iterable[Limit] = ()) -> None:
        for limit in removed:
            (limits := self._by_owner[owner := (limit.rule.team, limit.rule.key)]).remove(limit)
            if not limits:
                del self._by_owner[owner]
        for limit in added:
            self._by_owner.setdefault((limit.rule.team, limit.rule.key), []).append(limit)
        for forget in self.on_change:
            forget()

    def on_key(self, team: str, key: str) -> list[Limit]:
        owners = dict.fromkeys((("", ""), (team, ""), (team, key)))
        return [limit for owner in owners for limit in self._by_owner.get(owner, ())]
