"""Carries counters over a reload. A store knows a limit by its object, so one that stays keeps its object."""

from collections import Counter
from collections.abc import Iterable

from middleware.layers import RateLimit
from middleware.layers.waiting import FairQueue
from middleware.limits.counter_set import CounterSet
from middleware.limits.rules import Limit, LimitIndex


class LimitCarryover:
    """Nothing of the config before is changed until `commit`, since the new one may yet be refused."""

    def __init__(self, before: "LimitCarryover | None") -> None:
        self._before = before.limits if before else {}
        self._queue: FairQueue | None = before._queue if before else None
        self._queue_settings: FairQueue | None = None
        self._seen: Counter[tuple[object, ...]] = Counter()
        self._edits: list[tuple[Limit, Limit]] = []
        self.limits: dict[tuple[object, ...], Limit] = {}

    def adopt(self, limits: Iterable[Limit]) -> list[Limit]:
        adopted = []
        for new in limits:
            self._seen[kind := (new.kind, new.stored_name, new.rule.per, new.rule.shadow)] += 1
            name = (*kind, self._seen[kind])
            limit = self.limits[name] = self._before.get(name, new)
            adopted.append(limit)
            if limit.rule != new.rule:
                self._edits.append((limit, new))
        return adopted

    def adopt_layer(self, layer: RateLimit) -> None:
        layer.limits = LimitIndex(self.adopt(layer.limits.all))
        layer.tool_limits = LimitIndex(self.adopt(layer.tool_limits.all))
        if layer._queue is not None:  # those who wait keep their places
            self._queue_settings = layer._queue
            layer._queue = self._queue or layer._queue
        self._queue = layer._queue

    def commit(self, ledger: CounterSet) -> None:
        for limit, new in self._edits:
            vars(limit).update(vars(new))
        ledger.retune([limit for limit, _ in self._edits])
        if self._queue is not None and self._queue_settings is not None:
            self._queue.take_settings(self._queue_settings)
        self._before, self._edits = {}, []
