"""Credentials, known by their makers' prefixes or by the words around them.

Each pattern matches as soon as the start of its secret has come, which is what a stream's window needs.
Where a pattern also fits ordinary code, a `_confirm_` function, as `Kind.confirm` describes, weeds that out.
"""

import re
from collections.abc import Iterable

from middleware.guardrails.private_keys import PEM_HEADER, key_end, unclosed_header
from middleware.guardrails.scanner import NOT_A_MATCH, Kind, Scanner, compile_pattern
from middleware.guardrails.verdict import REDACTED

# The start of a word, which may follow an escape that nobody has read, as in JSON inside JSON.
_WORD_BEGINS = r"(?:\b|_|\\[nrt])"
# What stands between a name and its value: a colon or an equals sign, perhaps with quotes, escaped or not.
_ASSIGNED = r"""\\*["']? {0,3}[:=] {0,3}\\*["']?"""
# What could spell a secret in a raw body otherwise than the patterns do.
_HIDDEN_BY_AN_ESCAPE = (
    r"\\u00(?:2[^6]|3[^ceCE]|[4-7])",  # printable ASCII, but for the & < and > that Go's encoder escapes
    r"\\u(?:017[fF]|212[aA])",  # the long s and the Kelvin sign, which are s and k where case is ignored
    r"\\/",
    r"""://[\w.%-]*:[^\s"'@/]*\\[^nrt"]""",  # an escape in a URL's password
)

_API_KEYS = (
    r"sk-(?:proj|ant|svcacct|admin|or)-[\w-]{16,}",  # OpenAI, Anthropic, OpenRouter
    r"sk-[A-Za-z0-9]{32}[\w-]*",
    r"(?:AKIA|ASIA)[A-Z0-9]{16,}",  # AWS
    r"AIza[\w-]{35,}",  # Google
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9]{24,}",  # Stripe
    r"SG\.[\w-]{20,}\.[\w-]{20,}",  # SendGrid
)
_SHORT_PREFIXED_KEY = rf"{_WORD_BEGINS}(?P<redact>(?:sk-|xai-|gsk_)[\w-]{{20,}})"  # xAI, Groq and others
_TOKENS = (
    r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{22,}|glpat-[\w-]{20,}",  # GitHub, GitLab
    r"(?:xox[abeprs]|xapp)-[0-9][\w-]{9,}|hooks\.slack\.com/services/[\w/]{20,}",  # Slack
    r"(?:hf|npm)_[A-Za-z0-9]{30,}|pypi-AgE[\w-]{20,}|ya29\.[\w-]{20,}",  # Hugging Face, npm, PyPI, Google
    r"eyJ[\w-]{8,}\.eyJ[\w-]*(?:\.[\w-]+)?",  # a JWT
)
_BEARER_TOKEN = r"[Bb]earer (?P<redact>[\w.~+/-]{19,}[\w~+/-]=*)"
_BASIC_AUTHORIZATION = rf"[Aa]uthorization{_ASSIGNED}Basic (?P<redact>[A-Za-z0-9+/]{{8,}}=*)"
# But not ${VAR}, <this> or ***. The dollar is \x24, or the scanner would take it for an anchor.
_URL_PASSWORD = r"""://[\w.%-]*:(?P<redact>[^\s"'@/:\x24<{*\[\\]{3,})@"""
_ASSIGNED_SECRET = (
    rf"(?i:(?:api|access|secret)[_-]?key|secret|token|password){_ASSIGNED}(?P<redact>[\w/+=-]{{16,}})"
)

_PLACEHOLDERS = (b"password", b"pass", b"passwd", b"pwd", b"secret")
_CURSOR_NAME_LOOKBEHIND = 32
_MIN_MEAN_WORD_LENGTH = 4
_has_digit = re.compile(rb"[0-9]").search
_has_letter = re.compile(rb"[A-Za-z]").search
# Lower-case words with hyphens or underscores between them, as in sk-learn-is-a-library.
_is_words = re.compile(rb"[a-z]{1,15}+(?:[-_][a-z]{1,15}+)*+").fullmatch
# Words with separators, each with a few digits at most, as in MY_OAUTH2_TOKEN or path/to/v2/token.
_is_a_name = re.compile(rb"(?:[A-Za-z]{1,15}+[0-9]{0,3}+[-_./]){2,}+[A-Za-z]{0,15}+[0-9]{0,3}+").fullmatch
# Camel case around one digit or a well-known number, as in OAuth2Response or Ed25519PrivateKey.
_CAMEL_WORDS = rb"(?:[A-Z]{0,2}[a-z]{1,15}+)++"
_is_camel_case = re.compile(
    rb"%b(?:16|32|64|128|256|384|512|25519|[0-9])(?:%b)?" % (_CAMEL_WORDS, _CAMEL_WORDS)
).fullmatch
_words_in = re.compile(rb"[A-Z]?[a-z]{2,}").findall
# The name of a pagination cursor, such as `next_token: `, at the end of the text.
_ends_with_cursor_name = re.compile(rb"(?i)(?:page|next|continuation|sync)[_-]?token\W*+\Z").search


def _confirm_not_words(data: bytes, start: int, end: int) -> int:
    return NOT_A_MATCH if _is_words(data, start, end) else end


def _confirm_not_placeholder(data: bytes, start: int, end: int) -> int:
    return NOT_A_MATCH if data[start:end].lower() in _PLACEHOLDERS else end


def _confirm_random(data: bytes, start: int, end: int) -> int:
    """Accept a value that mixes letters and digits, and is not a variable's name or a placeholder."""
    is_mixed = _has_digit(data, start, end) and _has_letter(data, start, end)
    if is_mixed and not _is_a_name(data, start, end):
        return end
    return NOT_A_MATCH


def _confirm_assigned_secret(data: bytes, start: int, end: int) -> int:
    """Accept a random value, unless it is a pagination cursor or the name of a type."""
    if _ends_with_cursor_name(data, max(start - _CURSOR_NAME_LOOKBEHIND, 0), start):
        return NOT_A_MATCH
    # A type follows a space, as in `token: OAuth2Response`, and unlike `TOKEN=...` or a value in quotes.
    if data[start - 1 : start] == b" " and _is_type_name(data, start, end):
        return NOT_A_MATCH
    return _confirm_random(data, start, end)


def _is_type_name(data: bytes, start: int, end: int) -> bool:
    """Whether it is camel case whose words are long and make up half of it, as random letters seldom do."""
    if not _is_camel_case(data, start, end):
        return False
    words = _words_in(data, start, end)
    letters = sum(len(word) for word in words)
    return letters >= _MIN_MEAN_WORD_LENGTH * len(words) and letters >= (end - start) / 2


_KINDS = (
    Kind("private_key", PEM_HEADER, key_end),
    Kind("api_key", "|".join(_API_KEYS)),
    Kind("api_key", _SHORT_PREFIXED_KEY, _confirm_not_words),
    Kind("token", "|".join(_TOKENS)),
    Kind("token", _BEARER_TOKEN, _confirm_random),
    Kind("password", _BASIC_AUTHORIZATION),
    Kind("password", _URL_PASSWORD, _confirm_not_placeholder),
    Kind("password", _ASSIGNED_SECRET, _confirm_assigned_secret),
)


def _pattern_for_a_raw_body() -> str:
    """A pattern that matches any JSON that may hold a secret, with its escapes unread."""
    alternatives = []
    for kind in _KINDS:
        # After an escape, a word begins where the raw bytes don't show it.
        anywhere = kind.pattern.replace(_WORD_BEGINS, "")
        # An object is checked in its compact form, whatever white space it was sent with.
        spaced = anywhere.replace(_ASSIGNED, _ASSIGNED.replace(" {0,3}", r"\s*"))
        alternatives.append(spaced.replace("?P<redact>", ""))
    return "|".join([*alternatives, *_HIDDEN_BY_AN_ESCAPE])


class Secrets(Scanner):
    """A check for credentials.

        Guardrail(Secrets(), action="redact", stream="window")

    Args:
        kinds: What to find, by default all of these. `api_key` and `token` are those of well-known services,
            by their prefixes, and JWTs and bearer tokens. `private_key` is a PEM block, even one that is cut
            off. `password` is one in a URL or in Basic authorization, or 16 or more characters, with both
            letters and digits, that are assigned to a name such as `secret` or `api_key`.
        replacement: What a match becomes under `action="redact"`.

    Raises:
        ValueError: If `kinds` is empty, or has an unknown one.
    """

    name = "secrets"
    searches_raw_json = True
    _confirms_at_the_end = True  # for a private key that is cut off

    def __init__(self, kinds: Iterable[str] | None = None, *, replacement: str = REDACTED) -> None:
        super().__init__(_KINDS, kinds, replacement)
        self._in_a_raw_body = compile_pattern(_pattern_for_a_raw_body())

    def alarm_in(self, document: bytes, start: int) -> int | None:
        alarm = self._in_a_raw_body.search(document, start)
        return None if alarm is None else int(alarm.start())

    def undecided_from(self, text: str, start: int) -> int:
        """A private key is longer than any window, so it is undecided from its header until its footer."""
        return unclosed_header(text, start)
