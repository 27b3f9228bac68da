"""Credentials, known by their makers' prefixes or by the words around them.

Each pattern matches as soon as the start of its secret has come, which is what a stream's window needs.
"""

import re
from collections.abc import Iterable

from middleware.guardrails import private_keys
from middleware.guardrails.scanner import Kind, Scanner, compile_pattern
from middleware.guardrails.verdict import REDACTED

_WORD_BEGINS = r"(?:\b|_|\\[nrt])"
"""Also after an escape that nobody has read, as in JSON inside JSON."""
_IS_GIVEN = r"""\\*["']? {0,3}[:=] {0,3}\\*["']?"""
_HIDDEN_BY_AN_ESCAPE = r"""\\u00(?:2[^6]|3[^ceCE]|[4-7])|\\/|://[\w.%-]*:[^\s"'@/]*\\[^nrt"]"""
"""What could spell a secret otherwise than the patterns do. Go's encoder escapes & < and >, which can't."""
_is_words = re.compile(rb"[a-z]{1,15}+(?:[-_][a-z]{1,15}+)*+").fullmatch
_has_digit, _has_letter = re.compile(rb"[0-9]").search, re.compile(rb"[A-Za-z]").search
_is_a_name = re.compile(rb"(?:[A-Za-z]{1,15}+[0-9]{0,3}+[-_./]){2,}+[A-Za-z]{0,15}+[0-9]{0,3}+").fullmatch
_WORDS = rb"(?:[A-Z]{0,2}[a-z]{1,15}+)++"
_is_camel_case = re.compile(
    rb"%b(?:16|32|64|128|256|384|512|25519|[0-9])(?:%b)?" % (_WORDS, _WORDS)
).fullmatch
_syllables = re.compile(rb"[A-Z]?[a-z]{2,}").findall
_names_a_cursor = re.compile(rb"(?i)(?:page|next|continuation|sync)[_-]?token\W*+\Z").search
_PLACEHOLDERS = (b"password", b"pass", b"passwd", b"pwd", b"secret")


def _unless_words(data: bytes, start: int, end: int) -> int:
    return 0 if _is_words(data, start, end) else end


def _if_random(data: bytes, start: int, end: int) -> int:
    """And not a variable's name or a placeholder."""
    mixed = _has_digit(data, start, end) and _has_letter(data, start, end)
    return end if mixed and not _is_a_name(data, start, end) else 0


def _unless_code(data: bytes, start: int, end: int) -> int:
    """As in `token: OAuth2Response`, and unlike `TOKEN=...` or a value in quotes."""
    if _names_a_cursor(data, max(start - 32, 0), start):
        return 0
    if data[start - 1 : start] == b" " and _is_camel_case(data, start, end):
        syllables = _syllables(data, start, end)
        if sum(map(len, syllables)) >= max(4 * len(syllables), (end - start) / 2):
            return 0
    return _if_random(data, start, end)


def _unless_placeholder(data: bytes, start: int, end: int) -> int:
    return 0 if data[start:end].lower() in _PLACEHOLDERS else end


_KINDS = (
    Kind("private_key", private_keys.HEADER, private_keys.key_end),
    Kind(
        "api_key",
        "|".join(
            (
                r"sk-(?:proj|ant|svcacct|admin|or)-[\w-]{16,}",  # OpenAI, Anthropic, OpenRouter
                r"sk-[A-Za-z0-9]{32}[\w-]*",
                r"(?:AKIA|ASIA)[A-Z0-9]{16,}",  # AWS
                r"AIza[\w-]{35,}",  # Google
                r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9]{24,}",  # Stripe
                r"SG\.[\w-]{20,}\.[\w-]{20,}",  # SendGrid
            )
        ),
    ),
    Kind("api_key", rf"{_WORD_BEGINS}(?P<redact>(?:sk-|xai-|gsk_)[\w-]{{20,}})", _unless_words),
    Kind(
        "token",
        "|".join(
            (
                r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{22,}|glpat-[\w-]{20,}",
                r"(?:xox[abeprs]|xapp)-[0-9][\w-]{9,}|hooks\.slack\.com/services/[\w/]{20,}",
                r"(?:hf|npm)_[A-Za-z0-9]{30,}|pypi-AgE[\w-]{20,}|ya29\.[\w-]{20,}",
                r"eyJ[\w-]{8,}\.eyJ[\w-]*(?:\.[\w-]+)?",  # a JWT
            )
        ),
    ),
    Kind("token", r"[Bb]earer (?P<redact>[\w.~+/-]{19,}[\w~+/-]=*)", _if_random),
    Kind("password", rf"[Aa]uthorization{_IS_GIVEN}Basic (?P<redact>[A-Za-z0-9+/]{{8,}}=*)"),
    Kind("password", r"""://[\w.%-]*:(?P<redact>[^\s"'@/:$<{*\[\\]{3,})@""", _unless_placeholder),
    Kind(
        "password",
        rf"(?i:(?:api|access|secret)[_-]?key|secret|token|password){_IS_GIVEN}(?P<redact>[\w/+=-]{{16,}})",
        _unless_code,
    ),
)


class Secrets(Scanner):
    name = "secrets"

    def __init__(self, kinds: Iterable[str] | None = None, *, replacement: str = REDACTED) -> None:
        super().__init__(_KINDS, kinds, replacement)
        patterns = (kind.pattern.replace(_WORD_BEGINS, "").replace("?P<redact>", "") for kind in _KINDS)
        self._in_a_body = compile_pattern("|".join((*patterns, _HIDDEN_BY_AN_ESCAPE)))

    def clears(self, document: bytes) -> bool:
        return self._in_a_body.search(document) is None

    def undecided_from(self, text: str, start: int) -> int:
        return private_keys.unclosed_header(text, start)
