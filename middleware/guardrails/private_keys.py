"""How far a private key reaches from its PEM header. A header alone is only a mention of one.

A key may be cut off, or quoted in JSON, source code or a diff. These patterns need lookahead, so they are
Python's and not RE2's; each repetition is bounded or possessive, so that none backtracks far.
"""

import re

from middleware.guardrails.scanner import NOT_A_MATCH

_LONGEST_KEY = 16 * 1024

_LABEL = "[A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
PEM_HEADER = f"-----BEGIN {_LABEL}"
_FOOTER = f"-----END {_LABEL}"
# The quote that closes a JSON string, and then the end of its object or the next member's name.
_NEXT_JSON_MEMBER = r'"\s*+(?:\}|,\s*+"[\w -]{1,64}+"\s*+:)'
# The first thing after a header that its key can't reach past.
_next_boundary = re.compile(f"(?P<footer>{_FOOTER})|{PEM_HEADER}|{_NEXT_JSON_MEMBER}".encode()).search
# The last header or footer in a text.
_last_marker = re.compile(f"(?s).*(?:(?P<header>{PEM_HEADER})|{_FOOTER})").match

_BASE64 = "[A-Za-z0-9+/]"
# A line break, escaped or not, with whatever quotes, line numbers or marks of a diff surround it.
_LINE_BREAK = r"(?:\\++[nrt]|[^A-Za-z]){0,24}?"
# A line of the body: 12 or more characters of base64 that are not just an ordinary word.
_LINE = rf"{_LINE_BREAK}(?![A-Za-z][a-z]*+\b){_BASE64}{{12,}}+=*+"
# A first line that comes after fields such as `Proc-Type:` or `Version:`.
_LINE_AFTER_FIELDS = rf"(?s:.{{0,300}}?){_BASE64}{{40,}}+=*+"
# A last line of any length, where the text was cut off.
_CUT_LINE = rf"\s*+{_BASE64}++=*+\Z"
_body = re.compile(rf"(?:{_LINE}|{_LINE_AFTER_FIELDS})(?:{_LINE})*+(?:{_CUT_LINE})?".encode()).match


def key_end(data: bytes, start: int, end: int) -> int:
    """Where the key with this header ends: at its footer, or if it was cut off, where its body stops."""
    boundary = _next_boundary(data, end, end + _LONGEST_KEY)
    if boundary is not None and boundary["footer"]:
        return boundary.end()
    limit = len(data) if boundary is None else boundary.start()
    body = _body(data, end, limit)
    return NOT_A_MATCH if body is None else body.end()


def unclosed_header(text: str, start: int) -> int:
    """Where a header begins whose footer may still come, or else the text's length."""
    start = max(start, len(text) - _LONGEST_KEY)
    if text.find("PRIVATE KEY", start) < 0:
        return len(text)
    marker = _last_marker(text, start)
    if marker is not None and marker["header"]:
        return marker.start("header")
    return len(text)
