"""JSON as text: where its values stand, and how to change one and leave every other byte."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from json.decoder import scanstring  # type: ignore[attr-defined]
from typing import Any

import msgspec

from middleware.guardrails.verdict import Edit, edited
from middleware.request import without_surrogates

_ESCAPE = re.compile(
    r'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["\\/bfnrt])'
)
_STRING = r'"(?:[^"\\]++|\\.?)*+"?'
_LEAF = re.compile(rf'(?s){_STRING}|[^\s"{{}}\[\],:]++')
_TOKEN = re.compile(rf"{_LEAF.pattern}|[{{}}\[\]]")
_OPENS_AS_JSON = re.compile(r'\s*[{\["]').match
_IS_A_NAME = re.compile(r"\s*:").match
_any_value = msgspec.json.Decoder(msgspec.Raw).decode


class RepeatedName(ValueError):
    """One reader keeps the first of the two, and another the last."""


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise RepeatedName
    return members


parse = json.JSONDecoder(object_pairs_hook=_distinct).decode
"""Not msgspec, which keeps quiet about a repeated name and refuses half an emoji."""
compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


class Located:
    start: int
    end: int


class _String(str, Located):
    pass


class _Object(dict[str, Any], Located):
    pass


class _Array(list[Any], Located):
    pass


def parse_located(text: str) -> Any:
    """For text that `parse` took. Its strings, objects and arrays are `Located`."""
    tokens = _TOKEN.finditer(text)

    def value(token: re.Match[str]) -> Any:
        first, start = text[token.start()], token.start()
        node: _String | _Object | _Array
        if first == '"':
            node = _String(scanstring(text, start + 1)[0])
        elif first == "{":
            node = _Object()
            while (token := next(tokens))[0] != "}":
                name = value(token)
                node[name] = value(next(tokens))
        elif first == "[":
            node = _Array()
            while (token := next(tokens))[0] != "]":
                node.append(value(token))
        else:
            return parse(token[0])
        node.start, node.end = start, token.end()
        return node

    return value(next(tokens))


def is_json(text: str) -> bool:
    if not _OPENS_AS_JSON(text):
        return False
    try:
        _any_value(without_surrogates(data) if b"\\u" in (data := text.encode(errors="replace")) else data)
    except (ValueError, RecursionError):
        return False
    return True


class Unescaped:
    """A text with JSON's escapes read, which knows the way back from each of its positions."""

    def __init__(self, escaped: str) -> None:
        self._positions: list[int] = []
        self._shifts = [0]
        self.text = _ESCAPE.sub(self._read, escaped)

    def position(self, offset: int) -> int:
        return offset + self._shifts[bisect_left(self._positions, offset)]

    def _read(self, escape: re.Match[str]) -> str:
        self._positions.append(escape.start() - self._shifts[-1])
        self._shifts.append(self._shifts[-1] + len(escape[0]) - 1)
        character: str = scanstring(f'{escape[0]}"', 0)[0]
        return character


def within_leaves(text: str, edits: Sequence[Edit]) -> list[Edit]:
    """The same edits, cut so that the JSON stays valid. A number that one touches becomes a string.

    Names are numbered from the second on, or two could become equal and a reader would drop a member.
    """
    leaves = [found.span() for found in _LEAF.finditer(text)]
    ends, fitted = [end for _, end in leaves], list[Edit]()
    names = 0
    for start, end, new in edits:
        for first, last in _overlapping(leaves, bisect_right(ends, start), end):
            if text[first] != '"':
                if not fitted or fitted[-1].end <= first:
                    fitted.append(Edit(first, last, compact(new)))
            elif max(start, first + 1) < (inner_end := min(end, last - (text[last - 1] == '"'))):
                names += (is_name := _IS_A_NAME(text, last) is not None)
                number = f"#{names}" if is_name and names > 1 else ""
                fitted.append(Edit(max(start, first + 1), inner_end, compact(new)[1:-1] + number))
    return fitted


def strings_in(text: str) -> Iterator[tuple[int, str]]:
    """Where each string value's text begins, and that text with its escapes."""
    for found in _LEAF.finditer(text):
        if found[0].startswith('"') and not _IS_A_NAME(text, found.end()):
            yield found.start() + 1, found[0][1:].removesuffix('"')


def rewritten(document: str, node: Located, edits: Sequence[Edit]) -> Edit:
    """`edits` are to a string's own text, or to the `compact` form of any other value."""
    raw = document[node.start : node.end]
    if isinstance(node, str):
        position = Unescaped(raw[1:-1]).position
        escaped = [
            Edit(position(start) + 1, position(end) + 1, compact(new)[1:-1]) for start, end, new in edits
        ]
        return Edit(node.start, node.end, edited(raw, escaped))
    new = edited(old := compact(node), edits)
    if _LEAF.sub("0", old) != _LEAF.sub("0", new):
        return Edit(node.start, node.end, new)
    changes, starts = [], [edit.start for edit in edits]
    for at, was, now in zip(_LEAF.finditer(raw), _LEAF.finditer(old), _LEAF.findall(new), strict=True):
        if was[0] != now:
            inside = edits[bisect_right(starts, was.start()) : bisect_left(starts, was.end())]
            spelled = _respelled(at[0], was, inside)
            changes.append(Edit(*at.span(), spelled if _same_string(spelled, now) else now))
    return Edit(node.start, node.end, edited(raw, changes))


def _respelled(literal: str, compacted: re.Match[str], edits: Sequence[Edit]) -> str:
    """Makes edits to one spelling of a string in another, which escapes other characters."""
    source, target = Unescaped(compacted[0]), Unescaped(literal)

    def moved(offset: int) -> int:
        return target.position(
            bisect_left(range(len(source.text)), offset - compacted.start(), key=source.position)
        )

    return edited(literal, [Edit(moved(start), moved(end), new) for start, end, new in edits])


def _same_string(one: str, other: str) -> bool:
    try:
        return other.startswith('"') and bool(parse(one) == parse(other))
    except ValueError:
        return False


def _overlapping(leaves: Sequence[tuple[int, int]], index: int, end: int) -> Iterator[tuple[int, int]]:
    while index < len(leaves) and leaves[index][0] < end:
        yield leaves[index]
        index += 1
