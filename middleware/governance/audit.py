"""The audit log: what was blocked and what was decided, when and by whom. It holds no prompt or arguments."""

import asyncio
import logging
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Literal

import msgspec
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from middleware.clock import Clock
from middleware.context import Context
from middleware.store.base import StoreError
from middleware.store.oversight import Line, OversightStore

SHELVES = {
    **dict.fromkeys(("key.issued", "key.changed", "key.revoked", "budget.granted"), "decisions"),
    **dict.fromkeys(("approval.approved", "approval.denied", "ledger.imported"), "decisions"),
    **dict.fromkeys(
        ("approval.requested", "approval.used", "approval.expired", "approval.withdrawn"), "approvals"
    ),
    **dict.fromkeys(("guardrail.blocked", "policy.denied", "approval.refused"), "blocks"),
    **dict.fromkeys(("guardrail.rewritten", "guardrail.observed", "guardrail.failed"), "notes"),
}
"""Every action, and its shelf."""
MAX_UNSTORED = 50_000
_AT_ONCE = 500
_MOST_SEARCHED = 10_000
"""For one page. A filter that few entries pass gives a short page, and the place to go on from."""
_RETRY_SECONDS = 0.5
_CLOSING_SECONDS = 5

log = logging.getLogger("scallion.store")


class Entry(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A stored format."""

    format: Literal[1]
    id: str
    time: datetime
    action: str
    by: str = ""
    """The name of an admin key."""
    team: str = ""
    key: str = ""
    session: str = ""
    agent: str = ""
    request_id: str = ""
    guardrail: str = ""
    rule: str = ""
    point: str = ""
    tool: str = ""
    approval: str = ""
    edited: bool = False
    reason: str = ""


_decode = msgspec.json.Decoder(Entry).decode


class Audit:
    """What can't be stored now waits in memory. All of a process's entries share each write."""

    def __init__(self, store: OversightStore, clock: Clock, scrub: Callable[[str], str]) -> None:
        self._store, self._clock, self._scrub = store, clock, scrub
        self._unstored: deque[Line] = deque()
        self._queued = self._stored = self._dropped = 0
        self._failing = False
        self._writer: asyncio.Task[None] | None = None
        self._attempt_ended = asyncio.Event()
        self._verdicts: dict[tuple[str, ...], int] = defaultdict(int)

    def line(self, action: str, reason: str = "", **fields: Any) -> Line:
        now = datetime.fromtimestamp(self._clock.wall() // 1_000_000 / 1000, UTC)
        entry = Entry(
            format=1, id=secrets.token_hex(8), time=now, action=action, reason=self._scrub(reason), **fields
        )
        return SHELVES[action], msgspec.json.encode(entry)

    def record(self, action: str, **fields: Any) -> None:
        if len(self._unstored) >= MAX_UNSTORED:
            self._dropped += 1
            return
        self._unstored.append(self.line(action, **fields))
        self._queued += 1
        self._writer = self._writer or asyncio.create_task(self._write())

    def verdict(self, ctx: Context, guardrail: str, point: str, verdict: str, reason: str) -> None:
        self._verdicts[ctx.team, guardrail, point, verdict] += 1
        self.record(f"guardrail.{verdict}", **about(ctx), guardrail=guardrail, point=point, reason=reason)

    async def flush(self) -> None:
        """Returns once all so far is stored, or the store has failed."""
        queued = self._queued
        while self._stored < queued and not self._failing:
            await self._attempt_ended.wait()

    async def page(
        self, before: int, limit: int, team: str, action: str
    ) -> tuple[list[dict[str, Any]], int | None]:
        """The newest first, and the `before` of the next page."""
        await self.flush()
        shelves = [SHELVES[action]] if action else sorted(set(SHELVES.values()))
        found, size = list[dict[str, Any]](), _AT_ONCE if team or action else limit + 1
        for _ in range(_MOST_SEARCHED // _AT_ONCE):
            lines = await self._store.lines(shelves, before, size)
            for number, data in lines:
                entry = _decode(data)
                if team in ("", entry.team) and action in ("", entry.action):
                    if len(found) == limit:
                        return found, before
                    found.append(
                        {
                            name: value
                            for name, value in msgspec.to_builtins(entry).items()
                            if name != "format"
                        }
                    )
                before = number
            if len(lines) < size:
                return found, None
        return found, before

    async def close(self) -> None:
        if (writer := self._writer) is not None:
            await asyncio.wait((writer,), timeout=_CLOSING_SECONDS)
            writer.cancel()
            await asyncio.wait((writer,))
        if self._unstored:
            log.error("the store is down at exit, so the audit log lacks %d entries", len(self._unstored))

    def collect(self) -> Iterator[Metric]:
        labels = ("team", "guardrail", "point", "verdict")
        verdicts = CounterMetricFamily(
            "gateway_guardrail_verdicts", "Verdicts other than allow.", labels=labels
        )
        for values, count in self._verdicts.items():
            verdicts.add_metric(values, count)
        yield verdicts
        yield CounterMetricFamily(
            "gateway_audit_dropped", "Entries that could not be kept.", value=self._dropped
        )

    async def _write(self) -> None:
        try:
            while batch := list(islice(self._unstored, _AT_ONCE)):
                try:
                    await self._store.append(batch)
                except StoreError as error:
                    if not self._failing:
                        log.error(
                            "the audit log can't be stored, and is kept in memory until it can: %s", error
                        )
                    self._failing = True
                else:
                    self._failing, self._stored = False, self._stored + len(batch)
                    for _ in batch:
                        self._unstored.popleft()
                self._attempt_ended.set()
                self._attempt_ended = asyncio.Event()
                if self._failing:
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._writer = None


def about(ctx: Context) -> dict[str, str]:
    agent = getattr(ctx, "agent", "") or getattr(getattr(ctx, "turn", None), "agent", "")
    names = {"team": ctx.team, "key": ctx.key, "session": ctx.session, "request_id": ctx.request_id}
    return names | {"agent": agent, "tool": getattr(ctx, "tool", "")}
