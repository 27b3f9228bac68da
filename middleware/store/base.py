"""What a store does, whether it is in this process or in Redis. One suite of tests holds both to it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol, Self

from middleware.context import ModelCall
from middleware.errors import Refusal
from middleware.limits.counter_set import CounterSet
from middleware.limits.counters import Counter
from middleware.limits.daily_usage import Entry, Totals
from middleware.limits.reservation import Reservation
from middleware.limits.rules import Limit
from middleware.store.transfer import Record

OWNER_RETENTION_DAYS = 31

Ownership = tuple[str, str, str]
"""Object, team, provider."""
Payer = tuple[str, str | None]
"""A team, and one of its keys or None for all."""


class StoreError(Exception):
    """The store can't be opened, read or written."""


class AdmissionMode(IntEnum):
    """How a call asks to be admitted."""

    NOW_OR_NEVER = 0
    WILLING_TO_WAIT = 1
    WAITING = 2


class Report(NamedTuple):
    totals: Totals
    held_tokens: int
    held_cost: int


class Owners(Protocol):
    """Which team made each object that a provider keeps, such as a stored response."""

    def record(self, objects: Iterable[str], team: str, provider: str) -> None: ...

    async def of(self, objects: Collection[str]) -> set[Ownership]: ...


class Store(ABC):
    ledger: CounterSet
    owners: Owners
    refuse_when_down: bool
    shared: bool
    """Whether other processes draw on the same limits."""
    up: bool
    """Whether spend is being saved."""
    resets = 0
    """How often the ledger was found to have lost what it held."""

    @abstractmethod
    async def __aenter__(self) -> Self: ...

    @abstractmethod
    async def __aexit__(self, *_: object) -> None: ...

    @abstractmethod
    def request(self, call: ModelCall, mode: AdmissionMode) -> asyncio.Future[Reservation]:
        """Admits a call against all of its claims or none, after the calls that asked before it."""

    @abstractmethod
    def settle(self, hold: Reservation) -> asyncio.Future[None] | None:
        """Once for each hold. The future, if any, is done when other processes can rely on it."""

    @abstractmethod
    def withdraw(self, hold: Reservation) -> None:
        """In place of `settle`, for a call that left before it could run: it takes nothing."""

    @abstractmethod
    def let_go(self, hold: Reservation) -> None:
        """In place of `settle`, for a call that counts only towards rates, and is not `booked`."""

    @abstractmethod
    async def standings(self, limits: Sequence[Limit], holder: str = "") -> list[Counter]: ...

    @abstractmethod
    async def teams(self) -> list[str]:
        """At least those with usage this month."""

    @abstractmethod
    async def month_to_date(self, payers: Sequence[Payer]) -> list[Report]: ...

    @abstractmethod
    def usage(self, days: range) -> AsyncIterator[list[tuple[Entry, Totals]]]:
        """A page at a time, in no order."""

    @abstractmethod
    async def ledger_id(self) -> str:
        """Made when the ledger was, and lost with it."""

    @abstractmethod
    def export(self) -> AsyncIterator[list[Record]]: ...

    @abstractmethod
    async def take_in(self, source: str, records: Sequence[Record]) -> None:
        """Adds what the ledger `source` has and this one lacks. So it can be repeated."""

    async def granted(self, admission: asyncio.Future[Reservation]) -> Reservation:
        try:
            return await admission
        except asyncio.CancelledError:
            # A task can be cancelled between the grant and its waking.
            if not admission.cancelled() and admission.exception() is None:
                self.withdraw(admission.result())
            raise
        finally:
            del admission  # it holds a refusal, whose traceback holds this frame


def unavailable() -> Refusal:
    return Refusal("The gateway can't record spend just now.", code="store_unavailable", retry_after=1)
