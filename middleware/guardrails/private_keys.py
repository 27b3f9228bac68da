"""How far a private key reaches from its PEM header. A header alone is only a mention of one."""

import re

_LABEL = "[A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
HEADER = f"-----BEGIN {_LABEL}"
_LONGEST_KEY = 16 * 1024

_FOOTER = f"-----END {_LABEL}"
_NEXT_JSON_MEMBER = r'"\s*+(?:\}|,\s*+"[\w -]{1,64}+"\s*+:)'
_next_boundary = re.compile(f"(?P<footer>{_FOOTER})|{HEADER}|{_NEXT_JSON_MEMBER}".encode()).search
_last_marker = re.compile(f"(?s).*(?:(?P<header>{HEADER})|{_FOOTER})").match

_BASE64 = "[A-Za-z0-9+/]"
_LINE_BREAK = r"(?:\\++[nrt]|[^A-Za-z]){0,24}?"
"""With whatever quotes, line numbers or marks of a diff surround it."""
_LINE = rf"{_LINE_BREAK}(?![A-Za-z][a-z]*+\b){_BASE64}{{12,}}+=*+"
_AFTER_ITS_FIELDS = rf"(?s:.{{0,300}}?){_BASE64}{{40,}}+=*+"
_body = re.compile(rf"(?:{_LINE}|{_AFTER_ITS_FIELDS})(?:{_LINE})*+(?:\s*+{_BASE64}++=*+\Z)?".encode()).match


def key_end(data: bytes, start: int, end: int) -> int:
    """At its footer, or if it was cut off, where its body stops."""
    boundary = _next_boundary(data, end, end + _LONGEST_KEY)
    if boundary and boundary["footer"]:
        return boundary.end()
    body = _body(data, end, boundary.start() if boundary else len(data))
    return body.end() if body else 0


def unclosed_header(text: str, start: int) -> int:
    """Where one is whose footer may still come, or else the text's length."""
    if text.find("PRIVATE KEY", start := max(start, len(text) - _LONGEST_KEY)) < 0:
        return len(text)
    found = _last_marker(text, start)
    return found.start("header") if found and found["header"] else len(text)
