"""The config's JSON Schema, for editors. It knows the keys and their shapes; `scallion check` knows more."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from gateway.config.presets import PRESETS
from gateway.config.schema import BUILT_IN_LAYERS, Config, LayerEntry

Json = dict[str, Any]
_SCALAR: Json = {"type": ["string", "number", "boolean"]}
_VARIABLE: Json = {"type": "string", "pattern": r"\$\{"}


def json_schema() -> Json:
    sections: Json = {}
    _of(Config, sections)
    sections["Provider"]["properties"]["preset"] = {"type": "string", "examples": list(PRESETS)}
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Scallion's config"}
    config: Json = sections.pop("Config")
    return head | config | {"patternProperties": {"^x-": True}, "$defs": sections}


def _of(kind: Any, sections: Json) -> Json:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return _of(next(each for each in arguments if each is not NoneType), sections)
    if origin is list:
        return {"anyOf": [{"type": "array", "items": (item := _of(arguments[0], sections))}, item]}
    if origin is dict:
        return {"type": ["object", "null"], "additionalProperties": _of(arguments[1], sections)}
    if origin is Literal or kind is bool:
        return {"anyOf": [{"enum": list(arguments) or [True, False, "yes", "no", "on", "off"]}, _VARIABLE]}
    if origin is Annotated or kind is str:
        return _SCALAR
    if kind is Any:
        return {}
    if kind.__name__ not in sections:
        sections[kind.__name__] = {}  # some contain themselves
        sections[kind.__name__] = _layer(sections) if kind is LayerEntry else _section(kind, sections)
    return {"$ref": f"#/$defs/{kind.__name__}"}


def _section(kind: Any, sections: Json) -> Json:
    fields = msgspec.structs.fields(kind)
    properties = {each.name: _of(each.type, sections) for each in fields}
    mapping = {
        "type": ["object", "null"],
        "properties": properties,
        "required": [each.name for each in fields if each.required],
        "additionalProperties": False,
    }
    return {"anyOf": [mapping, properties[kind.shorthand]]} if kind.shorthand else mapping


def _layer(sections: Json) -> Json:
    with_options = {
        "type": "object",
        "minProperties": 1,
        "maxProperties": 1,
        "properties": {name: _of(kind, sections) for name, kind in BUILT_IN_LAYERS.items()},
        "patternProperties": {":": {"type": ["object", "null"]}},
        "additionalProperties": False,
    }
    return {"anyOf": [{"enum": list(BUILT_IN_LAYERS)}, {"type": "string", "pattern": ":"}, with_options]}
