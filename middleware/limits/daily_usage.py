"""Usage by day, team, key and model. Budgets are read from it, so editing a rule never loses spend."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import astuple

from middleware.limits.rules import Limit
from middleware.usage import Usage

MAX_MODELS_A_DAY = 200
"""For one key. Callers choose the names that a wildcard matches; the excess is booked as `ANY_MODEL`."""
ANY_MODEL = "*"


class Totals(Struct, gc=False, array_like=True):
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost: int = 0
    estimated_cost: int = 0

    def count(self, usage: Usage, cost: int, estimated_cost: int) -> None:
        self.requests += 1
        self.input_tokens += usage.input_tokens
        self.output_tokens += usage.output_tokens
        self.cache_read_tokens += usage.cache_read_tokens
        self.cache_write_tokens += usage.cache_write_tokens
        self.cost += cost
        self.estimated_cost += estimated_cost

    @classmethod
    def sum(cls, rows: Iterable["Totals"]) -> "Totals":
        return cls(*map(sum, zip(*map(astuple, rows), strict=True)))


Entry = tuple[int, str, str, str]
"""Day, team, key, model."""


def measures(usage: Usage | Totals, cost: int) -> tuple[int, ...]:
    """What one call counts for, in the order of the measures in `rules`."""
    counted_input = usage.input_tokens + usage.cache_write_tokens
    tokens = counted_input + usage.output_tokens
    return 1, tokens, counted_input, usage.output_tokens, tokens + usage.cache_read_tokens, cost


class DailyUsage:
    def __init__(self) -> None:
        self._teams: dict[str, dict[tuple[int, str], dict[str, Totals]]] = {}
        self._first_day = 0
        self.unsaved: dict[Entry, Totals] = {}

    def load(self, entry: Entry, totals: Totals) -> None:
        day, team, key, model = entry
        self._teams.setdefault(team, {}).setdefault((day, key), {})[model] = totals
        self._first_day = min(self._first_day, day)

    def add(self, entry: Entry, more: Totals) -> bool:
        """Unless the day is one of those that are only in the file."""
        day, team, key, model = entry
        if day < self._first_day:
            return False
        models = self._teams.setdefault(team, {}).setdefault((day, key), {})
        self.unsaved[entry] = models[model] = Totals.sum((models.get(model, Totals()), more))
        return True

    def record(self, entry: Entry, usage: Usage, cost: int, estimated_cost: int) -> None:
        day, team, key, model = entry
        try:
            totals = self._teams[team][day, key][model]
        except KeyError:
            models = self._teams.setdefault(team, {}).setdefault((day, key), {})
            if len(models) >= MAX_MODELS_A_DAY:
                entry = (day, team, key, ANY_MODEL)
            totals = models.setdefault(entry[3], Totals())
        totals.count(usage, cost, estimated_cost)
        self.unsaved[entry] = totals

    def teams(self) -> list[str]:
        return list(self._teams)

    def totals(self, days: range, team: str | None, key: str | None = None) -> Totals:
        return Totals.sum(totals for _, totals in self._rows(days, team, key))

    def spent(self, limit: Limit, days: range) -> int:
        rows = self._rows(days, limit.rule.team or None, limit.rule.key or None)
        total = Totals.sum(totals for model, totals in rows if model == ANY_MODEL or limit.covers(model))
        return measures(total, total.cost)[limit.measure]

    def forget_before(self, first_day: int) -> None:
        self._first_day = first_day
        for team, pages in self._teams.items():
            self._teams[team] = {page: models for page, models in pages.items() if page[0] >= first_day}

    def _rows(self, days: range, team: str | None, key: str | None) -> Iterator[tuple[str, Totals]]:
        for pages in self._teams.values() if team is None else (self._teams.get(team, {}),):
            wanted = (
                (page for page in pages if page[0] in days) if key is None else ((day, key) for day in days)
            )
            for page in wanted:
                yield from pages.get(page, {}).items()
