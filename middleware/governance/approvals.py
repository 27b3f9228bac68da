"""Approvals: requests that wait in the store for a person.

Each is stored under its binding, a hash of the one thing that it is for. Every change swaps the record
for its next revision together with its line in the audit log, so of any processes that race, one wins.
"""

import asyncio
import hashlib
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from middleware.clock import SECOND, Clock
from middleware.context import Context
from middleware.errors import Refusal
from middleware.governance.audit import Audit, about
from middleware.store.base import StoreError
from middleware.store.oversight import MAX_PENDING, OversightStore, Record, TooManyPending

MAX_SIZE = 2**20
_POLL_SECONDS = 0.1
_SWEPT_AT_ONCE = 100
_is_id = re.compile(r"apr_([0-9a-f]{32})[0-9a-f]{8}").fullmatch
_in_order = msgspec.json.Encoder(order="sorted", enc_hook=str).encode


class Approval(msgspec.Struct, frozen=True, kw_only=True):
    """A stored format. Times are milliseconds since the epoch."""

    format: Literal[1] = 1
    id: str
    revision: str = ""
    status: Literal["pending", "approved", "denied", "expired"] = "pending"
    team: str
    key: str
    session: str
    agent: str
    request_id: str
    point: str
    tool: str
    arguments: dict[str, Any]
    """A call's. At any other point, the `text` that is held."""
    reason: str
    held: Any = None
    """What else it takes to go on."""
    created: int
    expires: int
    decided_by: str = ""
    decision_reason: str = ""
    edited: bool = False
    taken_by: str = ""
    """The one call that has had its decision."""

    @property
    def binding(self) -> str:
        return self.id[4:36]

    def refusal(self, what: str) -> str:
        if self.status == "expired":
            return f"{what} needed approval, and that expired ({self.id})."
        return f"{what} was denied by an approver ({self.id}): {self.decision_reason}".rstrip(": .") + "."


class ApprovalRequest(msgspec.Struct, frozen=True):
    """What to ask an approver."""

    point: str
    tool: str
    arguments: dict[str, Any]
    reason: str
    held: Any = None


def binding_of(*parts: Any) -> str:
    return hashlib.sha256(_in_order(parts)).hexdigest()[:32]


def identity_of(team: str, key: str, tool: str, arguments: dict[str, Any]) -> str:
    """Outside of a turn, a call has nothing to be known by but what it asks for."""
    return binding_of(team, key, tool, _whole_as_integers(arguments))


def _whole_as_integers(value: Any) -> Any:
    """A model that repeats a call may write 77.0 for 77."""
    if isinstance(value, dict):
        return {name: _whole_as_integers(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [*map(_whole_as_integers, value)]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


_decode = msgspec.json.Decoder(Approval).decode
_encode = msgspec.json.Encoder(enc_hook=str).encode


class Approvals:
    """A store's failure is a `StoreError`."""

    def __init__(
        self,
        store: OversightStore,
        audit: Audit,
        clock: Clock,
        *,
        expires: float,
        retention: float,
        announce: Callable[[Approval], None],
    ) -> None:
        self._store, self._audit, self._clock, self._announce = store, audit, clock, announce
        self._life_ms, self._retention_ms = round(expires * 1000), round(retention * 1000)
        self._withdrawing: set[asyncio.Task[None]] = set()

    async def find(self, binding: str) -> Approval | None:
        while (data := await self._store.read(binding)) is not None:
            approval = _decode(data)
            if not _can_lapse(approval) or approval.expires > self._now():
                return approval
            await self._swap(approval, replace(approval, status="expired"), "expired")
        return None

    async def get(self, name: str) -> Approval | None:
        approval = await self.find(found[1]) if (found := _is_id(name)) else None
        return approval if approval is not None and approval.id == name else None

    async def obtain(
        self, binding: str, taker: str, ctx: Context, plea: ApprovalRequest | None, wait: float = 0
    ) -> Approval | None:
        """The approval as it stands after at most `wait`. A decision is now the taker's, and nobody else's.

        If there is none for the taker, a plea makes one.
        """
        deadline, awaited = self._clock.now() + wait * SECOND, ""
        while True:
            approval = await self.find(binding)
            if awaited and (
                approval is None or approval.id != awaited or approval.taken_by not in ("", taker)
            ):
                raise Refusal(f"An equal call has had the decision on {awaited}.")
            if approval is None or approval.taken_by not in ("", taker):
                if plea is None:
                    return None
                await self._ask(binding, approval, ctx, plea)
            elif approval.status == "pending":
                if self._clock.now() >= deadline:
                    return approval
                awaited = approval.id
                await asyncio.sleep(_POLL_SECONDS)
            elif approval.taken_by:
                return approval
            else:
                taken = replace(approval, taken_by=taker)
                if await self._swap(approval, taken, "used" if approval.status == "approved" else ""):
                    return taken

    async def decide(
        self, name: str, approve: bool, by: str, reason: str, edit: Callable[[Approval], dict[str, Any]]
    ) -> Approval:
        """`edit` gives the arguments that are approved. Those must be used within another lifetime."""
        while True:
            if (approval := await self.find(found[1]) if (found := _is_id(name)) else None) is None:
                raise no_approval()
            if approval.id != name or approval.status != "pending":
                state = approval.status if approval.id == name else "settled"
                message = (
                    "This approval has expired."
                    if state == "expired"
                    else f"This approval was already {state}."
                )
                raise Refusal(message, code="already_decided", status=409)
            arguments = edit(approval)
            decided = replace(
                approval,
                status="approved" if approve else "denied",
                arguments=arguments,
                edited=_in_order(arguments) != _in_order(approval.arguments),
                expires=self._now() + self._life_ms,
                decided_by=by,
                decision_reason=reason,
            )
            if await self._swap(
                approval, decided, decided.status, by=by, reason=reason, edited=decided.edited
            ):
                return decided

    async def undecided(self, names: Iterable[str]) -> list[str]:
        found = await asyncio.gather(*map(self.get, names), return_exceptions=True)
        for error in (each for each in found if isinstance(each, BaseException)):
            raise error
        return [each.id for each in found if isinstance(each, Approval) and each.status == "pending"]

    async def until_decided(self, names: Sequence[str], seconds: float) -> None:
        deadline = self._clock.now() + seconds * SECOND
        while (names := await self.undecided(names)) and self._clock.now() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    def withdraw(self, names: Iterable[str]) -> asyncio.Future[None]:
        """For what will never be resumed. It goes on if its caller is cancelled."""
        self._withdrawing.add(task := asyncio.create_task(self._withdraw(names)))
        task.add_done_callback(self._withdrawing.discard)
        return asyncio.shield(task)

    async def page(self, after: tuple[int, str] | None, limit: int) -> tuple[list[Approval], bool]:
        """Those that are pending, the first to expire first, and whether there are more."""
        page = [*map(_decode, await self._store.pending(max(after or (0, ""), (self._now(), "~")), limit))]
        return page, bool(page and await self._store.pending((page[-1].expires, page[-1].binding), 1))

    async def count_pending(self) -> dict[str, int]:
        await self.sweep()
        return await self._store.count_pending()

    async def sweep(self) -> bool:
        """Expires what is late, and forgets what is old. Returns whether it found anything."""
        for approval in (due := [*map(_decode, await self._store.due(self._now(), _SWEPT_AT_ONCE))]):
            if _can_lapse(approval):
                await self._swap(approval, replace(approval, status="expired"), "expired")
            else:
                await self._swap(approval, None, "")
        return bool(due)

    async def close(self) -> None:
        await asyncio.gather(*self._withdrawing)

    async def _withdraw(self, names: Iterable[str]) -> None:
        with suppress(StoreError):  # then they expire
            for name in names:
                while (approval := await self.get(name)) and _can_lapse(approval):
                    await self._swap(approval, None, "withdrawn")

    async def _ask(self, binding: str, old: Approval | None, ctx: Context, plea: ApprovalRequest) -> None:
        now = self._now()
        fields: dict[str, Any] = about(ctx) | msgspec.structs.asdict(plea)
        new = Approval(
            id=f"apr_{binding}{secrets.token_hex(4)}", created=now, expires=now + self._life_ms, **fields
        )
        if len(_encode(new)) > MAX_SIZE:
            raise self._unasked(ctx, plea, f"is too large to be held for it ({MAX_SIZE >> 20} MiB)")
        try:
            if await self._swap(old, new, "requested", reason=plea.reason):
                self._announce(new)
        except TooManyPending:
            raise self._unasked(ctx, plea, f"the team already has {MAX_PENDING:,} pending") from None

    def _unasked(self, ctx: Context, plea: ApprovalRequest, why: str) -> Refusal:
        message = f"This needs approval, and {why}."
        self._audit.record("approval.refused", **about(ctx), point=plea.point, reason=message)
        return Refusal(message)

    async def _swap(self, old: Approval | None, new: Approval | None, action: str, **fields: Any) -> bool:
        approval = new or old
        assert approval is not None
        names = {
            name: getattr(approval, name)
            for name in ("team", "key", "session", "agent", "request_id", "point", "tool")
        }
        lines = (
            [self._audit.line(f"approval.{action}", approval=approval.id, **names, **fields)]
            if action
            else []
        )
        revision = secrets.token_hex(8)
        due = approval.expires if _can_lapse(approval) else self._now() + self._retention_ms
        data = _encode(replace(new, revision=revision)) if new else b""
        record = Record(
            approval.binding, revision, approval.team, bool(new and new.status == "pending"), due, data
        )
        await self._audit.flush()  # so that the log keeps its order
        return await self._store.swap(old.revision if old else "", record, lines)

    def _now(self) -> int:
        return self._clock.wall() * 1000 // SECOND


def no_approval() -> Refusal:
    return Refusal("There is no such approval. Its turn may have been dropped.", code="not_found")


def _can_lapse(approval: Approval) -> bool:
    return approval.status in ("pending", "approved") and not approval.taken_by
