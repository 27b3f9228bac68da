"""Personal data that has a form. Names and addresses have none: those need a webhook or a judge.

Each pattern finds candidates, and its `_confirm_` function, as `Kind.confirm` describes, weeds out what
only looks so.
"""

import re
from collections.abc import Iterable, Iterator

from middleware.guardrails.scanner import NOT_A_MATCH, Kind, Scanner
from middleware.guardrails.verdict import REDACTED

_MIN_CARD_DIGITS = 13
_MIN_IBAN_LENGTH = 15
_MIN_PHONE_DIGITS = 8
_MIN_NORTH_AMERICAN_DIGITS = 11
_MAX_PHONE_DIGITS = 15

# The start of a word, which may follow an escape that nobody has read, as in JSON inside JSON.
_WORD_BEGINS = r"(?:\b|\\[nrt])"
_EMAIL = r"[\w\p{Latin}.%+-]+@(?:[0-9\p{Latin}-]+\.)+[A-Za-z]{2,}"
# From 13 to 19 digits together, or grouped as 4-4-4-4, 4-4-4-4-3, 4-6-4 or 4-6-5.
_CARD = r"[2-6]\d{12,18}|[2-6]\d{3}(?:(?:[ -]\d{4}){3}(?:[ -]\d{3})?|[ -]\d{6}[ -]\d{4,5})"
# A country, two check digits and an account, in capitals.
_IBAN = r"[A-Z]{2}\d\d(?:[ -]?[A-Z0-9]){11,30}"
_PHONES = (
    r"\+[1-9]\d{0,2}(?:[ .-]?(?:\(\d{1,4}\)|\d)){6,14}",  # international
    r"(?:\(\d{3}\) ?|\b\d{3}[ .-])\d{3}[.-]\d{4}\b|\(\d{3}\) ?\d{3} \d{4}\b",  # North American
    r"\b0[1-9]\d{0,3}[ -]\d{3,4}[ -]?\d{3,4}\b|\b0[1-9](?:[ .]\d\d){4}\b",  # national, grouped after a 0
)
_groups = re.compile(rb"[A-Z0-9]+").finditer
_is_a_fraction = re.compile(rb"\+\d+\.\d+").fullmatch
# What has an @ and is no address: a git remote, a product of matrices, a package's version, or logo@2x.png.
_is_code = re.compile(rb"(?i)git@.*|.*@(?:self|\d+\.\d+)\..*|.*\.(?:png|jpe?g|gif|svg|webp)").fullmatch


def _prefixes(data: bytes, start: int, end: int) -> Iterator[tuple[str, int]]:
    """Yield a match without its separators, and where it ends; then the same with one group fewer, and so on.

    What follows a number may look like more of it.
    """
    groups = list(_groups(data, start, end))
    while groups:
        characters = b"".join(group[0] for group in groups)
        yield characters.decode(), groups[-1].end()
        groups.pop()


def _passes_luhn(digits: str) -> bool:
    total = 0
    for position, digit in enumerate(reversed(digits)):
        value = int(digit)
        if position % 2 == 1:
            value *= 2
        total += value // 10 + value % 10
    return total % 10 == 0


def _passes_mod_97(iban: str) -> bool:
    """The IBAN's checksum: the first four characters go last, and the letters count from 10 to 35."""
    rearranged = iban[4:] + iban[:4]
    digits = "".join(str(int(character, 36)) for character in rearranged)
    return int(digits) % 97 == 1


def _confirm_card(data: bytes, start: int, end: int) -> int:
    follows_a_decimal_point = data[start - 1 : start] == b"." and data[start - 2 : start - 1].isdigit()
    if follows_a_decimal_point:
        return NOT_A_MATCH
    for digits, prefix_end in _prefixes(data, start, end):
        if len(digits) >= _MIN_CARD_DIGITS and _passes_luhn(digits):
            return prefix_end
    return NOT_A_MATCH


def _confirm_iban(data: bytes, start: int, end: int) -> int:
    for iban, prefix_end in _prefixes(data, start, end):
        if len(iban) >= _MIN_IBAN_LENGTH and _passes_mod_97(iban):
            return prefix_end
    return NOT_A_MATCH


def _confirm_phone(data: bytes, start: int, end: int) -> int:
    # Straight after a letter or a digit it is a sum or a time's zone, unless that letter ends an escape.
    if data[start - 1 : start].isalnum() and data[start - 2 : start - 1] != b"\\":
        return NOT_A_MATCH
    if data[end : end + 1] == b"_":  # a file's name in a diff
        return NOT_A_MATCH
    if _is_a_fraction(data, start, end):
        return NOT_A_MATCH
    min_digits = _MIN_NORTH_AMERICAN_DIGITS if data.startswith(b"+1", start) else _MIN_PHONE_DIGITS
    for digits, prefix_end in _prefixes(data, start, end):
        if min_digits <= len(digits) <= _MAX_PHONE_DIGITS:
            return prefix_end
    return NOT_A_MATCH


def _confirm_email(data: bytes, start: int, end: int) -> int:
    return NOT_A_MATCH if _is_code(data, start, end) else end


_KINDS = (
    Kind("email", _EMAIL, _confirm_email),
    Kind("phone", "|".join(_PHONES), _confirm_phone, short=True),
    Kind("card", rf"{_WORD_BEGINS}(?P<redact>{_CARD})\b", _confirm_card, short=True),
    Kind("iban", rf"{_WORD_BEGINS}(?P<redact>{_IBAN})\b", _confirm_iban, short=True),
)


class PersonalData(Scanner):
    """A check for personal data that has a form. It does not find names or postal addresses.

        Guardrail(PersonalData(["card", "iban"]), at="input", action="redact")

    Args:
        kinds: What to find, by default all of these: `email`; `phone`, if it is international, North
            American, or grouped after a 0; `card`, and `iban` in capitals, if their checksums hold.
        replacement: What a match becomes under `action="redact"`.

    Raises:
        ValueError: If `kinds` is empty, or has an unknown one.
    """

    name = "pii"

    def __init__(self, kinds: Iterable[str] | None = None, *, replacement: str = REDACTED) -> None:
        super().__init__(_KINDS, kinds, replacement)
