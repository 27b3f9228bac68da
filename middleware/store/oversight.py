"""Where approvals, the audit log and the register of issued keys and grants are kept."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

MAX_ENTRIES = 200_000
"""On each shelf of the log, so that a flood of one kind can't push another out."""
MAX_PENDING = 1_000
"""For one team."""
PAGE_BYTES = 4 * 2**20

Line = tuple[str, bytes]
"""An entry of the log, after the name of its shelf. No two are equal."""


class Record(NamedTuple):
    name: str
    revision: str
    team: str
    pending: bool
    due: int
    """When it needs attention, in milliseconds since the epoch."""
    data: bytes


class TooManyPending(Exception):
    pass


class OversightStore(ABC):
    """A failure is a `StoreError`, after which a write may or may not have been made."""

    async def check(self) -> None:  # noqa: B027
        """Called twice a second."""

    async def close(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    async def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    async def swap(self, revision: str, new: Record, lines: Sequence[Line]) -> bool:
        """Writes it and the lines, or neither if its stored revision, "" for none, is not `revision`.

        Without data, the record is removed. Raises `TooManyPending`.
        """

    @abstractmethod
    async def pending(self, after: tuple[int, str], limit: int) -> list[bytes]:
        """By `due` and then name. A page ends early once it has `PAGE_BYTES`."""

    @abstractmethod
    async def due(self, now: int, limit: int) -> list[bytes]:
        """Likewise."""

    @abstractmethod
    async def count_pending(self) -> dict[str, int]:
        """By team."""

    @abstractmethod
    async def append(self, lines: Sequence[Line]) -> None: ...

    @abstractmethod
    async def lines(self, shelves: Sequence[str], before: int, limit: int) -> list[tuple[int, bytes]]:
        """With their numbers, the newest first."""

    @abstractmethod
    async def register(self, known: str) -> tuple[str, dict[str, bytes]] | None:
        """Its version and all of its entries by name, unless that version is the `known` one."""

    @abstractmethod
    async def enter(self, name: str, old: bytes, new: bytes, lines: Sequence[Line]) -> bool:
        """Writes the entry and the lines, or neither if the entry is not `old`. Empty means none."""

    async def lead(self, process: str, milliseconds: int) -> bool:
        """Whether this process is the one to speak for all, for so long. Zero gives that up."""
        return True
