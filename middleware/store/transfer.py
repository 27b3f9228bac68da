"""A ledger as a file of JSON lines, for backups and for moving between stores. It is a stored format."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from middleware.limits.counters import SessionEntry
from middleware.limits.daily_usage import Entry, Totals
from middleware.limits.periods import date_of, day_of

VERSION = 1

_Count = Annotated[int, Meta(ge=0, le=2**60)]
_Text = Annotated[str, Meta(max_length=65_536)]
_Name = Annotated[str, Meta(max_length=256, pattern=r"\A[^\n]*\Z")]

Shares = dict[str, list[int]]
"""A row's amounts, by the ledger that first counted them. However ledgers are merged, each counts once."""


class Header(Struct, tag="scallion-ledger"):
    version: int
    ledger: _Name


class UsageRecord(Struct, tag="usage", omit_defaults=True):
    day: date
    team: _Name
    key: _Name
    model: _Text
    requests: _Count
    input_tokens: _Count
    output_tokens: _Count
    cache_read_tokens: _Count
    cache_write_tokens: _Count
    nano_usd: _Count
    estimated_nano_usd: _Count
    imported: dict[_Name, Annotated[list[_Count], Meta(min_length=7, max_length=7)]] = {}

    @classmethod
    def of(cls, entry: Entry, totals: Totals, imported: Shares) -> "UsageRecord":
        return replace(cls(date_of(entry[0]), *entry[1:], *astuple(totals)), imported=imported)

    @property
    def entry(self) -> Entry:
        return day_of(self.day), self.team, self.key, self.model

    @property
    def amounts(self) -> tuple[int, ...]:
        return astuple(self)[4:-1]


class SessionRecord(Struct, tag="session", omit_defaults=True):
    budget: _Text
    holder: _Text
    resets: date
    spent: _Count
    imported: dict[_Name, Annotated[list[_Count], Meta(min_length=1, max_length=1)]] = {}

    @classmethod
    def of(cls, entry: SessionEntry, spent: int, imported: Shares) -> "SessionRecord":
        return cls(entry[0], entry[1], date_of(entry[2]), spent, imported)

    @property
    def entry(self) -> SessionEntry:
        return self.budget, self.holder, day_of(self.resets)

    @property
    def amounts(self) -> tuple[int, ...]:
        return (self.spent,)


class ObjectRecord(Struct, tag="object"):
    id: _Text
    team: _Name
    provider: _Name
    day: date


class End(Struct, tag="end"):
    """Tells a whole file from one that was cut short."""

    records: int


class _AnyHeader(Struct):
    type: Literal["scallion-ledger"]
    version: int


Record = UsageRecord | SessionRecord | ObjectRecord

_line = msgspec.json.Decoder(UsageRecord | SessionRecord | ObjectRecord | End)
encode_lines = msgspec.json.Encoder().encode_lines


def shares_of(amounts: Sequence[int], imported: Shares, ledger: str) -> Shares:
    """What a ledger didn't import, it counted itself."""
    own = [max(amount - sum(each[at] for each in imported.values()), 0) for at, amount in enumerate(amounts)]
    return {**imported, ledger: own}


def belongs_to(record: Record, team: str) -> bool:
    if isinstance(record, SessionRecord):
        return record.holder.startswith((f"{team} session ", f"{team} key "))
    return record.team == team


def read(lines: Iterable[bytes]) -> tuple[Header, Iterator[Record]]:
    """Either part raises a `ValueError` that names the line at fault."""
    numbered = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    first = next(numbered, (1, b""))[1].removeprefix(b"\xef\xbb\xbf")
    try:
        if (version := msgspec.json.decode(first, type=_AnyHeader).version) == VERSION:
            return msgspec.json.decode(first, type=Header), _records(numbered)
    except (ValueError, RecursionError):
        raise ValueError("it is not a ledger from `scallion usage --export`, in UTF-8") from None
    raise ValueError(f"it has format {version}, and this release reads {VERSION}")


def _records(numbered: Iterator[tuple[int, bytes]]) -> Iterator[Record]:
    for count, (number, line) in enumerate(numbered):
        try:
            record: Record | End = _line.decode(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {number} is not valid: {error}") from None
        if not isinstance(record, End):
            yield record
        elif record.records != count:
            raise ValueError(f"it has {count} records, and its last line says {record.records}")
        elif (extra := next(numbered, None)) is not None:
            raise ValueError(f"line {extra[0]} comes after its end")
        else:
            return
    raise ValueError("it was cut short: its last line is missing")
