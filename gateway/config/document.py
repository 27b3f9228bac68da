"""Parses YAML into a tree of text, in which every node knows its position.

Scalars stay text until the schema says what they are. So a team named `no` and a secret of `0123`
mean what they look like, which they don't under YAML's own typing.
The tree's depth and size are bounded, with aliases expanded.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import yaml

from gateway.config.errors import START_OF_FILE, Position

_MAX_DEPTH = 40
_MAX_NODES = 2_000_000
_TOO_LARGE = "this is nested too deeply, or too large once aliases expand"
_STANDARD_TAGS = (":str", ":int", ":float", ":bool", ":map", ":seq")
_NULLS = ("", "~", "null", "Null", "NULL")
_NO_BREAK_SPACE = "\xa0"
_DIGIT_GROUP = re.compile(r"\d{3}(?!\d)")
_KEY_SAFE_TO_SHOW = re.compile(r"[a-z_*-]{1,24}")
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(slots=True)
class Node:
    """A scalar, a list or a mapping. The value is None where the file has none."""

    value: "str | list[Node] | dict[str, Node] | None"
    position: Position
    quoted: bool = False
    size: int = 1
    """The number of nodes in this one, itself included."""
    depth: int = 0
    """The number of levels beneath this node."""


class YamlError(Exception):
    """Something is wrong with the YAML itself, whatever the schema says."""

    def __init__(self, cause: str, position: Position) -> None:
        self.cause = cause
        self.position = position


class Document(NamedTuple):
    """A parsed file."""

    root: Node
    errors: list[YamlError]
    """The errors that didn't stop the parsing, such as a duplicate key."""


def parse(data: bytes) -> Document:
    """Parses UTF-8 or UTF-16. Raises `YamlError` if no tree can be made of it."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        position = _line_at(data, error.start)
        raise YamlError("the file is not UTF-8 or UTF-16; save it as UTF-8", position) from None
    try:
        return _TreeBuilder(yaml.parse(text, _Loader)).build()
    except yaml.MarkedYAMLError as error:
        cause = f"not valid YAML: {error.problem}{_hint_for(error, text)}"
        raise YamlError(cause, _position_of(error.problem_mark)) from None
    except yaml.reader.ReaderError as error:
        position = _line_at(text.encode(), error.position)
        raise YamlError("the file has a control character; remove it", position) from None


class _TreeBuilder:
    """Builds the tree from the YAML parser's events."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, Node] = {}
        self._errors: list[YamlError] = []

    def build(self) -> Document:
        root = Node(None, START_OF_FILE)
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            node = self._node(event, depth=0)
            if node.value is None:  # an empty document, as after a closing `---`
                continue
            if root.value is not None:
                raise YamlError("the file has a second document; remove the `---`", node.position)
            root = node
        return Document(root, self._errors)

    def _node(self, event: Any, depth: int) -> Node:
        """The node that begins with `event`."""
        position = _position_of(event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise YamlError("no anchor has this name; quote a value that begins with `*`", position)
            return self._anchors[event.anchor]
        if event.tag and not event.tag.endswith(_STANDARD_TAGS):
            raise YamlError("YAML tags are not supported; quote a value that begins with `!`", position)
        if isinstance(event, yaml.ScalarEvent):
            node = _scalar(event, position)
        else:
            node = self._collection(event, position, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, start: Any, position: Position, depth: int) -> Node:
        """A list or a mapping, read up to its end."""
        if depth >= _MAX_DEPTH:
            raise YamlError(_TOO_LARGE, position)
        children = []
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                break
            children.append(self._node(event, depth + 1))
        is_mapping = isinstance(start, yaml.MappingStartEvent)
        node = Node(
            self._mapping(children) if is_mapping else children,
            position,
            size=1 + sum(child.size for child in children),
            depth=1 + max((child.depth for child in children), default=0),
        )
        # An alias can bring in a whole tree, so the depth of the recursion doesn't bound these.
        if node.depth >= _MAX_DEPTH or node.size > _MAX_NODES:
            raise YamlError(_TOO_LARGE, position)
        return node

    def _mapping(self, keys_and_values: list[Node]) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        previous = Node(None, START_OF_FILE)
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            if not isinstance(key.value, str):
                self._errors.append(YamlError("a key must be plain text", key.position))
            elif value.value is None and _continues_number(previous, key):
                previous.value = f"{previous.value},{key.value}"
            elif key.value == "<<" and not key.quoted:
                for source in _merge_sources(key, value):
                    merged = source | merged  # the earlier source wins
            elif key.value in own:
                self._errors.append(_duplicate_key(key.value, key.position, own[key.value]))
            elif isinstance(value.value, str):
                own[key.value] = value
                previous = value
            else:
                # An error about a whole list or mapping points at its key, and not at its first item.
                own[key.value] = replace(value, position=key.position)
                previous = value
        return merged | own


def _scalar(event: yaml.ScalarEvent, position: Position) -> Node:
    quoted = bool(event.style or event.tag)
    if not quoted and event.value in _NULLS:
        return Node(None, position)
    return Node(event.value, position, quoted)


def _merge_sources(key: Node, value: Node) -> Iterator[dict[str, Node]]:
    """The mappings that a `<<` key merges in."""
    sources = value.value if isinstance(value.value, list) else [value]
    for source in sources:
        if not isinstance(source.value, dict):
            raise YamlError("`<<` takes a mapping, or a list of them", key.position)
        yield source.value


def _duplicate_key(key: str, position: Position, first_value: Node) -> YamlError:
    name = f" `{key}`" if _KEY_SAFE_TO_SHOW.fullmatch(key) else ""
    return YamlError(f"duplicate key{name}: it is already on line {first_value.position.line}", position)


def _continues_number(value: Node, key: Node) -> bool:
    """Whether `key` is really the rest of `value`.

    In `{requests: 1,000/min}`, YAML ends the value at the comma and takes `000/min` for a key.
    """
    if not isinstance(value.value, str) or not value.value[-1:].isdigit():
        return False
    after_comma = Position(value.position.line, value.position.column + len(value.value) + 1)
    return key.position == after_comma and _DIGIT_GROUP.match(str(key.value)) is not None


def _position_of(mark: Any) -> Position:
    """The parser's marks count from 0."""
    if not mark:
        return START_OF_FILE
    return Position(mark.line + 1, mark.column + 1)


def _line_at(data: bytes, offset: int) -> Position:
    """The start of the line that holds the byte at `offset`."""
    return Position(data.count(b"\n", 0, offset) + 1, 1)


def _hint_for(error: yaml.MarkedYAMLError, text: str) -> str:
    """The likely remedy, to add to the parser's own message. It is empty if there is none to offer."""
    line_number = _position_of(error.problem_mark).line
    lines = text.split("\n")
    line = lines[line_number - 1] if line_number <= len(lines) else ""
    if "\t" in line:
        return "; indent with spaces, not tabs"
    if line.startswith("```"):
        return "; remove the Markdown fence"
    if _NO_BREAK_SPACE in text:
        line_with_space = text.count("\n", 0, text.index(_NO_BREAK_SPACE)) + 1
        return f"; line {line_with_space} has a no-break space: retype it"
    if "${" in line:
        return '; inside {...} or [...], put quotes around "${NAME}"'
    if "*" in line:
        return "; quote a value that begins with `*`"
    if error.context_mark:
        first_line = _position_of(error.context_mark).line
        if first_line != line_number:
            return f"; check the indentation, brackets and quotes from line {first_line}"
    return ""
