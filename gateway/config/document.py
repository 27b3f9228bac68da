"""YAML as a tree of text with positions.

Scalars stay text until the schema says what they are. So a team named `no` and a secret of `0123`
mean what they look like, which they don't under YAML's own typing.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from gateway.config.errors import Position

_MAX_DEPTH = 40
_MAX_NODES = 2_000_000
"""With aliases expanded."""
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DIGIT_GROUP = re.compile(r"\d{3}(?!\d)")


@dataclass(slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    position: Position
    quoted: bool = False
    size: int = 1
    depth: int = 0


class SyntaxFault(Exception):
    def __init__(self, cause: str, position: Position) -> None:
        self.cause = cause
        self.position = position


def parse(data: bytes) -> tuple[Node, list[SyntaxFault]]:
    """The tree, and the faults that it could be read in spite of."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SyntaxFault("the file is not UTF-8 or UTF-16; save it as UTF-8", (line, 1)) from None
    try:
        builder = _Builder(yaml.parse(text, _Loader))
        return builder.document(), builder.errors
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise SyntaxFault("the file has a control character; remove it", (line, 1)) from None


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, Node] = {}
        self.errors: list[SyntaxFault] = []

    def document(self) -> Node:
        root = Node(None, (1, 1))
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, 0)
                if node.value is not None and root.value is not None:
                    raise SyntaxFault("the file has a second document; remove the `---`", node.position)
                root = root if node.value is None else node
        return root

    def _node(self, event: Any, depth: int) -> Node:
        position = _position(event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise SyntaxFault("no anchor has this name; quote a value that begins with `*`", position)
            return self._anchors[event.anchor]
        if event.tag and not event.tag.endswith((":str", ":int", ":float", ":bool", ":map", ":seq")):
            raise SyntaxFault("YAML tags are not supported; quote a value that begins with `!`", position)
        if isinstance(event, yaml.ScalarEvent):
            quoted = bool(event.style or event.tag)
            empty = not quoted and event.value in ("", "~", "null", "Null", "NULL")
            node = Node(None if empty else event.value, position, quoted)
        else:
            node = Node(None, position, depth=_MAX_DEPTH)
            if depth < _MAX_DEPTH:
                children = []
                while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                    children.append(self._node(child, depth + 1))
                node.size += sum(child.size for child in children)
                node.depth = 1 + max((child.depth for child in children), default=0)
                node.value = (
                    self._mapping(children) if isinstance(event, yaml.MappingStartEvent) else children
                )
            if node.depth >= _MAX_DEPTH or node.size > _MAX_NODES:
                raise SyntaxFault("this is nested too deeply, or too large once aliases expand", position)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, children: list[Node]) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        previous = Node(None, (0, 0))
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                self.errors.append(SyntaxFault("a key must be plain text", key.position))
            elif value.value is None and _continues_number(previous, key):
                previous.value = f"{previous.value},{key.value}"
            elif key.value == "<<" and not key.quoted:
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        raise SyntaxFault("`<<` takes a mapping, or a list of them", key.position)
                    merged = source.value | merged
            elif key.value in own:
                name = f" `{key.value}`" if re.fullmatch(r"[a-z_*-]{1,24}", key.value) else ""
                cause = f"duplicate key{name}: it is already on line {own[key.value].position[0]}"
                self.errors.append(SyntaxFault(cause, key.position))
            else:
                previous = value
                own[key.value] = value
                if not isinstance(value.value, str):
                    own[key.value] = Node(value.value, key.position, size=value.size, depth=value.depth)
        return merged | own


def _continues_number(value: Node, key: Node) -> bool:
    """In `{requests: 1,000/min}`, YAML ends the value at the comma and takes the rest for a key."""
    if not isinstance(value.value, str) or not value.value[-1:].isdigit():
        return False
    line, column = value.position
    return key.position == (line, column + len(value.value) + 1) and bool(_DIGIT_GROUP.match(str(key.value)))


def _position(mark: Any) -> Position:
    return (mark.line + 1, mark.column + 1) if mark else (1, 1)


def _explain(error: yaml.MarkedYAMLError, text: str) -> SyntaxFault:
    position = _position(error.problem_mark)
    line = "".join(text.split("\n")[position[0] - 1 : position[0]])
    cause = f"not valid YAML: {error.problem}"
    if "\t" in line:
        cause += "; indent with spaces, not tabs"
    elif line.startswith("```"):
        cause += "; remove the Markdown fence"
    elif "\xa0" in text:
        cause += f"; line {text.count(chr(10), 0, text.index(chr(0xA0))) + 1} has a no-break space: retype it"
    elif "${" in line:
        cause += '; inside {...} or [...], put quotes around "${NAME}"'
    elif "*" in line:
        cause += "; quote a value that begins with `*`"
    elif error.context_mark and error.context_mark.line + 1 != position[0]:
        cause += f"; check the indentation, brackets and quotes from line {error.context_mark.line + 1}"
    return SyntaxFault(cause, position)
