"""JSON as text: where its values stand, and how to change one and leave every other character.

A check sees a string with its escapes read, and any other value in its `compact` form. Its edits count
positions in that view. This module carries them back to the document, however that was spelled.

A leaf is a string, a number, a boolean or null. The name of a member is a leaf too.
"""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from json.decoder import scanstring  # type: ignore[attr-defined]
from typing import Any

import msgspec

from middleware.guardrails.verdict import Edit, edited
from middleware.request import without_surrogates

# One character's escape: a pair of surrogates, any other \uXXXX, or a short one such as \n.
_ESCAPE = re.compile(
    r'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["\\/bfnrt])'
)
# A string, which may have been cut off. The quantifiers are possessive, so it never backtracks.
_STRING = r'"(?:[^"\\]++|\\.?)*+"?'
# A string, or a run of anything but white space and punctuation.
_LEAF = re.compile(rf'(?s){_STRING}|[^\s"{{}}\[\],:]++')
# A leaf or a bracket. In valid JSON the commas and colons add nothing, and so are skipped.
_TOKEN = re.compile(rf"{_LEAF.pattern}|[{{}}\[\]]")
# The escapes that make a quote hard to tell from the end of a string.
_MASKED_ESCAPE = re.compile(r'\\["\\]')
_opens_as_json = re.compile(r'\s*[{\["]').match
_colon_follows = re.compile(r"\s*:").match
_validate = msgspec.json.Decoder(msgspec.Raw).decode


class RepeatedName(ValueError):
    """An object has a name twice. One reader keeps the first of the two values, and another the last."""


def _object_with_distinct_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise RepeatedName
    return members


parse = json.JSONDecoder(object_pairs_hook=_object_with_distinct_names).decode
"""Parses JSON. It is not msgspec, which keeps quiet about a repeated name and refuses a lone surrogate."""
compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
"""Writes JSON with no white space, and no escape that isn't needed."""


class Located:
    """A parsed value that knows where its JSON starts and ends in the document."""

    start: int
    end: int


class _String(str, Located):
    pass


class _Object(dict[str, Any], Located):
    pass


class _Array(list[Any], Located):
    pass


def parse_located(text: str) -> Any:
    """Parse JSON so that its strings, objects and arrays are `Located`. `parse` must have accepted it."""
    tokens = _TOKEN.finditer(text)

    def read_value(token: re.Match[str]) -> Any:
        """Read the value that begins with `token`, consuming the tokens up to its last."""
        start = token.start()
        node: _String | _Object | _Array
        if text[start] == '"':
            string, _ = scanstring(text, start + 1)
            node = _String(string)
        elif text[start] == "{":
            node = _Object()
            token = next(tokens)
            while token[0] != "}":
                name = read_value(token)
                node[name] = read_value(next(tokens))
                token = next(tokens)
        elif text[start] == "[":
            node = _Array()
            token = next(tokens)
            while token[0] != "]":
                node.append(read_value(token))
                token = next(tokens)
        else:
            return parse(token[0])
        node.start = start
        node.end = token.end()
        return node

    return read_value(next(tokens))


def located_strings(text: str, root: Any, strings: Sequence[Any]) -> list[Located] | None:
    """Locate some of the values in `root`, which `parse` has made of `text`. It is a fast `parse_located`.

    The parser makes a new object for each string of two characters or more, and keeps their order. So the
    nth string of `root` is between the nth pair of quotes. It returns None if given any other value.
    """
    if not all(isinstance(string, str) and len(string) > 1 for string in strings):
        return None
    in_order: list[str] = []
    _collect_strings([root], in_order)
    ordinals = {id(string): ordinal for ordinal, string in enumerate(in_order)}
    masked = _MASKED_ESCAPE.sub("__", text)
    quotes = list(accumulate(len(piece) + 1 for piece in masked.split('"')))  # the position after each
    located: list[Located] = []
    for string in strings:
        ordinal = ordinals.get(id(string))
        if ordinal is None:
            return None
        node = _String(string)
        node.start = quotes[2 * ordinal] - 1
        node.end = quotes[2 * ordinal + 1]
        located.append(node)
    return located


def _collect_strings(values: Iterable[Any], strings: list[str]) -> None:
    """Append every name and string within `values`, in the order of their JSON."""
    for value in values:
        if type(value) is str:
            strings.append(value)
        elif type(value) is dict:
            _collect_strings(chain.from_iterable(value.items()), strings)
        elif type(value) is list:
            _collect_strings(value, strings)


def is_json(text: str) -> bool:
    """Whether the text is one JSON object, array or string."""
    if not _opens_as_json(text):
        return False
    data = text.encode(errors="replace")
    if b"\\u" in data:
        data = without_surrogates(data)
    try:
        _validate(data)
    except (ValueError, RecursionError):
        return False
    return True


class Unescaped:
    """A `text` with JSON's escapes read, which knows the way back from each of its positions."""

    def __init__(self, escaped: str) -> None:
        self._escape_offsets: list[int] = []
        """Where the character of each escape is in `text`."""
        self._shifts = [0]
        """How much longer the escaped text is after no escape, after one, after two, and so on."""
        self.text = _ESCAPE.sub(self._read_escape, escaped)

    def position(self, offset: int) -> int:
        """Where the character at `offset` of `text` begins in the escaped text."""
        escapes_before = bisect_left(self._escape_offsets, offset)
        return offset + self._shifts[escapes_before]

    def offset(self, position: int) -> int:
        """The inverse of `position`. A position inside an escape gives the character after it."""
        return bisect_left(range(len(self.text)), position, key=self.position)

    def _read_escape(self, escape: re.Match[str]) -> str:
        shift = self._shifts[-1]
        self._escape_offsets.append(escape.start() - shift)
        self._shifts.append(shift + len(escape[0]) - 1)
        character: str = scanstring(f'{escape[0]}"', 0)[0]
        return character


def within_leaves(text: str, edits: Sequence[Edit]) -> list[Edit]:
    """The same edits to a JSON text, cut so that it stays valid. A number that one touches becomes a string.

    Edited names are numbered from the second on, or two could become equal and a reader would drop a member.
    """
    leaves = [leaf.span() for leaf in _LEAF.finditer(text)]
    leaf_ends = [end for _, end in leaves]
    fitted: list[Edit] = []
    edited_names = 0
    for edit in edits:
        first_touched = bisect_right(leaf_ends, edit.start)
        for leaf_start, leaf_end in _leaves_before(edit.end, leaves, first_touched):
            if text[leaf_start] != '"':
                if not fitted or fitted[-1].end <= leaf_start:  # unless an earlier edit has replaced it
                    fitted.append(Edit(leaf_start, leaf_end, compact(edit.text)))
                continue
            # The edit stays between the quotes, of which the last is missing if the text was cut off.
            content_end = leaf_end - 1 if text[leaf_end - 1] == '"' else leaf_end
            start = max(edit.start, leaf_start + 1)
            end = min(edit.end, content_end)
            if start >= end:
                continue
            replacement = _escaped(edit.text)
            if _colon_follows(text, leaf_end):
                edited_names += 1
                if edited_names > 1:
                    replacement += f"#{edited_names}"
            fitted.append(Edit(start, end, replacement))
    return fitted


def strings_in(text: str) -> Iterator[tuple[int, str]]:
    """Yield where each string value's content begins, and that content, escaped. Names are skipped."""
    for leaf in _LEAF.finditer(text):
        if leaf[0].startswith('"') and not _colon_follows(text, leaf.end()):
            yield leaf.start() + 1, leaf[0][1:].removesuffix('"')


def rewritten(document: str, node: Located, edits: Sequence[Edit]) -> Edit:
    """The edit to the document that makes `edits` to one of its values.

    `edits` are to a string's own text, or to the `compact` form of any other value.
    """
    raw = document[node.start : node.end]
    if isinstance(node, str):
        return Edit(node.start, node.end, _rewritten_string(raw, edits))
    return Edit(node.start, node.end, _rewritten_container(raw, compact(node), edits))


def _rewritten_string(literal: str, edits: Sequence[Edit]) -> str:
    """Make edits to a string's text in its quoted JSON, keeping the escapes of the rest."""
    content = literal[1:-1]
    position = Unescaped(content).position
    escaped_edits = [Edit(position(edit.start), position(edit.end), _escaped(edit.text)) for edit in edits]
    return f'"{edited(content, escaped_edits)}"'


def _rewritten_container(raw: str, old: str, edits: Sequence[Edit]) -> str:
    """Make edits to `old`, the compact form of an object or array, in `raw`, the form that it was sent in.

    If only leaves change, the white space and the other leaves are kept. Otherwise it is written anew.
    """
    new = edited(old, edits)
    same_structure = _LEAF.sub("0", old) == _LEAF.sub("0", new)
    if not same_structure:
        return new
    edit_starts = [edit.start for edit in edits]
    raw_edits = []
    leaves = zip(_LEAF.finditer(raw), _LEAF.finditer(old), _LEAF.findall(new), strict=True)
    for raw_leaf, old_leaf, new_leaf in leaves:
        if old_leaf[0] == new_leaf:
            continue
        first_inside = bisect_right(edit_starts, old_leaf.start())
        past_inside = bisect_left(edit_starts, old_leaf.end())
        respelled = _respelled(raw_leaf[0], old_leaf, edits[first_inside:past_inside])
        # The raw spelling is kept only if it provably means what the check asked for.
        replacement = respelled if _same_string(respelled, new_leaf) else new_leaf
        raw_edits.append(Edit(raw_leaf.start(), raw_leaf.end(), replacement))
    return edited(raw, raw_edits)


def _respelled(literal: str, compact_leaf: re.Match[str], edits: Sequence[Edit]) -> str:
    """Make edits to a string's compact spelling in `literal`, which may escape other characters."""
    source = Unescaped(compact_leaf[0])
    target = Unescaped(literal)

    def moved(position: int) -> int:
        return target.position(source.offset(position - compact_leaf.start()))

    return edited(literal, [Edit(moved(edit.start), moved(edit.end), edit.text) for edit in edits])


def _same_string(one: str, other: str) -> bool:
    """Whether both are JSON for the same string."""
    try:
        return other.startswith('"') and bool(parse(one) == parse(other))
    except ValueError:
        return False


def _escaped(text: str) -> str:
    """The text as it stands between the quotes of a JSON string."""
    return compact(text)[1:-1]


def _leaves_before(end: int, leaves: Sequence[tuple[int, int]], index: int) -> Iterator[tuple[int, int]]:
    """Yield the spans of the leaves, from the one at `index` on, that start before `end`."""
    while index < len(leaves) and leaves[index][0] < end:
        yield leaves[index]
        index += 1
