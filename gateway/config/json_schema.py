"""Derives the config's JSON Schema, for editors, from the types in `schema` and the layer registry.

It knows the keys and their shapes, and accepts whatever the converter does. `scallion check` knows more.
"""

from collections.abc import Iterable
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from gateway.config.fields import Section, without_none
from gateway.config.layers import LAYERS, LayerEntry
from gateway.config.presets import PRESETS
from gateway.config.schema import Config
from gateway.config.values import OneOf

Json = dict[str, Any]


def json_schema() -> Json:
    """The schema that `scallion schema` prints."""
    definitions: Json = {}
    config = _section_schema(Config, definitions)
    # A preset has several spellings, so these are only examples.
    definitions["Provider"]["properties"]["preset"] = {"type": "string", "examples": list(PRESETS)}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Scallion's config",
        **config,
        "patternProperties": {"^x-": True},
        "$defs": definitions,
    }


def _schema_of(field_type: Any, definitions: Json) -> Json:
    """The schema of one field. The sections that it refers to are added to `definitions`."""
    origin = get_origin(field_type)
    arguments = get_args(field_type)
    if origin in (Union, UnionType):
        return _schema_of(without_none(field_type), definitions)
    if origin is list:
        item = _schema_of(arguments[0], definitions)
        return {"anyOf": [{"type": "array", "items": item}, item]}
    if origin is dict:
        return {"type": ["object", "null"], "additionalProperties": _schema_of(arguments[1], definitions)}
    if origin is Literal:
        return _choice_schema(arguments)
    if origin is Annotated and isinstance(arguments[1], OneOf):
        return _choice_schema(arguments[1].choices)
    if field_type is bool:
        return _choice_schema([True, False, "yes", "no", "on", "off"])
    if origin is Annotated or field_type is str:
        return {"type": ["string", "number", "boolean"]}
    if field_type is Any:
        return {}
    return _reference_to(field_type, definitions)


def _choice_schema(choices: Iterable[object]) -> Json:
    """One of the choices, or a `${VARIABLE}`."""
    return {"anyOf": [{"enum": list(choices)}, {"type": "string", "pattern": r"\$\{"}]}


def _reference_to(section_type: type[Section], definitions: Json) -> Json:
    name = section_type.__name__
    if name not in definitions:
        definitions[name] = {}  # stops the recursion if a section contains itself
        if section_type is LayerEntry:
            definitions[name] = _layer_entry_schema(definitions)
        else:
            definitions[name] = _section_schema(section_type, definitions)
    return {"$ref": f"#/$defs/{name}"}


def _section_schema(section_type: type[Section], definitions: Json) -> Json:
    fields = msgspec.structs.fields(section_type)
    properties = {field.name: _schema_of(field.type, definitions) for field in fields}
    mapping = {
        "type": ["object", "null"],
        "properties": properties,
        "required": [field.name for field in fields if field.required],
        "additionalProperties": False,
    }
    if section_type.shorthand:
        return {"anyOf": [mapping, properties[section_type.shorthand]]}
    return mapping


def _layer_entry_schema(definitions: Json) -> Json:
    built_in_name = {"enum": list(LAYERS)}
    custom_name = {"type": "string", "pattern": ":"}
    name_with_options = {
        "type": "object",
        "minProperties": 1,
        "maxProperties": 1,
        "properties": {name: _schema_of(spec.options, definitions) for name, spec in LAYERS.items()},
        "patternProperties": {":": {"type": ["object", "null"]}},
        "additionalProperties": False,
    }
    return {"anyOf": [built_in_name, custom_name, name_with_options]}
