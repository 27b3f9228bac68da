"""Personal data that has a form. Names and addresses have none: those need a webhook or a judge."""

import re
from collections.abc import Iterable, Iterator

from middleware.guardrails.scanner import Kind, Scanner
from middleware.guardrails.verdict import REDACTED

_WORD_BEGINS = r"(?:\b|\\[nrt])"
_CARD = r"[2-6]\d{12,18}|[2-6]\d{3}(?:(?:[ -]\d{4}){3}(?:[ -]\d{3})?|[ -]\d{6}[ -]\d{4,5})"
_PHONES = (
    r"\+[1-9]\d{0,2}(?:[ .-]?(?:\(\d{1,4}\)|\d)){6,14}",
    r"(?:\(\d{3}\) ?|\b\d{3}[ .-])\d{3}[.-]\d{4}\b|\(\d{3}\) ?\d{3} \d{4}\b",
    r"\b0[1-9]\d{0,3}[ -]\d{3,4}[ -]?\d{3,4}\b|\b0[1-9](?:[ .]\d\d){4}\b",
)
_groups = re.compile(rb"[A-Z0-9]+").finditer
_is_a_fraction = re.compile(rb"\+\d+\.\d+").fullmatch
_is_code = re.compile(rb"(?i)git@.*|.*@(?:self|\d+\.\d+)\..*|.*\.(?:png|jpe?g|gif|svg|webp)").fullmatch
"""A remote, a product of matrices, a package's version, or logo@2x.png."""


def _prefixes(data: bytes, start: int, end: int) -> Iterator[tuple[str, int]]:
    """A match's first groups, ever fewer: what follows a number may look like more of it."""
    groups = list(_groups(data, start, end))
    for count in range(len(groups), 0, -1):
        yield b"".join(group[0] for group in groups[:count]).decode(), groups[count - 1].end()


def _card(data: bytes, start: int, end: int) -> int:
    if data[start - 1 : start] == b"." and data[start - 2 : start - 1].isdigit():
        return 0
    for digits, stop in _prefixes(data, start, end):
        weighted = (int(digit) * (1 + place % 2) for place, digit in enumerate(reversed(digits)))
        if len(digits) >= 13 and sum(value // 10 + value % 10 for value in weighted) % 10 == 0:  # Luhn's
            return stop
    return 0


def _iban(data: bytes, start: int, end: int) -> int:
    for code, stop in _prefixes(data, start, end):
        if len(code) >= 15 and int("".join(str(int(each, 36)) for each in code[4:] + code[:4])) % 97 == 1:
            return stop
    return 0


def _phone(data: bytes, start: int, end: int) -> int:
    if data[start - 1 : start].isalnum() and data[start - 2 : start - 1] != b"\\":  # a sum, or a time's zone
        return 0
    if data[end : end + 1] == b"_":  # a file's name in a diff
        return 0
    least = 11 if data.startswith(b"+1", start) else 8
    stops = (stop for digits, stop in _prefixes(data, start, end) if least <= len(digits) <= 15)
    return 0 if _is_a_fraction(data, start, end) else next(stops, 0)


def _email(data: bytes, start: int, end: int) -> int:
    return 0 if _is_code(data, start, end) else end


_KINDS = (
    Kind("email", r"[\w\p{Latin}.%+-]+@(?:[0-9\p{Latin}-]+\.)+[A-Za-z]{2,}", _email),
    Kind("phone", "|".join(_PHONES), _phone, short=True),
    Kind("card", rf"{_WORD_BEGINS}(?P<redact>{_CARD})\b", _card, short=True),
    Kind("iban", rf"{_WORD_BEGINS}(?P<redact>[A-Z]{{2}}\d\d(?:[ -]?[A-Z0-9]){{11,30}})\b", _iban, short=True),
)


class PersonalData(Scanner):
    name = "pii"

    def __init__(self, kinds: Iterable[str] | None = None, *, replacement: str = REDACTED) -> None:
        super().__init__(_KINDS, kinds, replacement)
