"""From the YAML tree to the schema, noting every fault instead of stopping at the first."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from gateway.config.document import Node
from gateway.config.errors import ConfigErrors, ConfigPath, suggest
from gateway.config.schema import BUILT_IN_LAYERS, LayerEntry, Section

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-([^}]*))?\})?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?")


class Converter:
    def __init__(self, errors: ConfigErrors, environment: Mapping[str, str]) -> None:
        self._errors = errors
        self._environment = environment
        self.whole = True
        """False once a part is missing, without which the parts can't be checked against each other."""

    def convert(self, node: Node, kind: Any, place: ConfigPath) -> Any:
        """The value, or None after a fault."""
        self._errors.positions[place] = node.position
        try:
            return self._value(node, kind, place)
        except ValueError as error:
            self._errors.add(place, str(error))
            return None

    def _value(self, node: Node, kind: Any, place: ConfigPath) -> Any:
        origin, arguments = _parts(kind)
        if origin in (Union, UnionType):
            # Left empty, an optional key is a slip: a limit that silently wasn't set would be worse.
            return self._value(node, next(each for each in arguments if each is not NoneType), place)
        if origin is list:
            if node.value is None:
                raise ValueError("has no value; give one, or remove the key")
            if not isinstance(node.value, list):
                return [self._value(node, arguments[0], place)]
            items = [
                self.convert(item, arguments[0], (*place, index)) for index, item in enumerate(node.value)
            ]
            self.whole &= None not in items
            return items
        if origin is dict:
            return self._named(_mapping(node), get_args(arguments[0])[1], arguments[1], place)
        if origin is Annotated:
            return arguments[1](self._text(node))
        if origin is Literal or kind is bool:
            choices = _BOOLEANS if kind is bool else {choice: choice for choice in arguments}
            if (word := self._text(node).strip().lower()) not in choices:
                raise ValueError(f"not a known value{suggest(word, choices)}")
            return choices[word]
        if kind is str:
            return self._text(node)
        if kind is LayerEntry:
            return self._layer(node, place)
        if kind is Any:
            return self._untyped(node, place)
        if kind.shorthand and not isinstance(node.value, dict):
            return kind(**{kind.shorthand: self._value(node, _fields(kind)[kind.shorthand].type, place)})
        return self._section(_mapping(node), kind, place)

    def _named(
        self, nodes: dict[str, Node], parse: Callable[[str], str], kind: Any, place: ConfigPath
    ) -> Any:
        named = {}
        for name, node in nodes.items():
            value = self.convert(node, kind, (*place, name))
            try:
                named[parse(name)] = value
            except ValueError as error:
                self._errors.add((*place, name), str(error))
                self.whole = False
            self.whole &= value is not None or kind is Any
        return named

    def _section(self, nodes: dict[str, Node], kind: type[Section], place: ConfigPath) -> Section:
        fields, given = _fields(kind), {}
        for name, node in nodes.items():
            here = (*place, name)
            if name in fields:
                if (value := self.convert(node, fields[name].type, here)) is not None:
                    given[name] = value
            elif node.value is None and not re.fullmatch(r"[a-z_]{1,20}", name):
                self._errors.add(place, "expected `key: value`, with a space after the colon", node.position)
            elif place or not name.startswith("x-"):  # top-level x- keys are a home for anchors
                self._errors.add(here, f"unknown key{suggest(name, fields)}", node.position)
        for name, field in fields.items():
            if field.required and name not in given:
                if name not in nodes:
                    self._errors.add(place, f"`{name}` is required")
                given[name], self.whole = None, False
        return kind(**given)

    def _layer(self, node: Node, place: ConfigPath) -> LayerEntry:
        if isinstance(node.value, dict):
            if len(node.value) != 1:
                raise ValueError("expected one layer, as `name` or `name: {options}`; indent its options")
            ((name, options),) = node.value.items()
        else:
            name, options = self._text(node), Node(None, node.position)
        if ":" in name:
            _mapping(options)
            return LayerEntry(name=name, options=self.convert(options, Any, (*place, name)) or {})
        if name not in BUILT_IN_LAYERS:
            unknown = f"unknown layer `{self._errors.shown(name)}` (your own is written `module:attribute`)"
            raise ValueError(unknown + suggest(name, BUILT_IN_LAYERS))
        if name == "otel" and place[0] != "stack":
            raise ValueError("`otel` belongs in the org's `stack`, from where it also traces turns and tools")
        if name == "otel" and options.value is None:
            options = Node({}, options.position)
        return LayerEntry(name=name, options=self._value(options, BUILT_IN_LAYERS[name], (*place, name)))

    def _untyped(self, node: Node, place: ConfigPath) -> Any:
        if isinstance(node.value, dict):
            return {name: self.convert(item, Any, (*place, name)) for name, item in node.value.items()}
        if isinstance(node.value, list):
            return [self.convert(item, Any, (*place, index)) for index, item in enumerate(node.value)]
        if node.value is None:
            return None
        text = self._text(node)
        scalar = text.lower()
        return msgspec.json.decode(scalar) if not node.quoted and _JSON_SCALAR.fullmatch(scalar) else text

    def _text(self, node: Node) -> str:
        if node.value is None:
            raise ValueError("has no value; give one, or remove the key")
        if not isinstance(node.value, str):
            raise ValueError("expected a single value, not a list or a mapping")
        text = _VARIABLE.sub(self._expand, node.value)
        if text != node.value:
            self._errors.expanded.add(text)
        return text

    def _expand(self, found: re.Match[str]) -> str:
        name, default = found.groups()
        if found[0] == "$${":
            return "${"
        if name is None:
            raise ValueError("expected ${NAME} or ${NAME:-default}; a literal one is written $${")
        if default is not None:
            return self._environment.get(name) or default
        if name not in self._environment:
            raise ValueError(f"the environment variable {self._errors.shown(name)} is not set")
        return self._environment[name]


def _mapping(node: Node) -> dict[str, Node]:
    if node.value is not None and not isinstance(node.value, dict):
        raise ValueError("expected a mapping of `key: value` pairs")
    return node.value or {}


@cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


@cache
def _fields(kind: type[Section]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind)}
