"""Fits schemas to Claude's structured outputs, which take a part of JSON Schema and only so much of it.

The rules are from https://platform.claude.com/docs/en/build-with-claude/structured-outputs/schema-rules.
A constraint that is not taken moves to the description. A schema whose shape can't be kept is not strict.
"""

import re
from typing import Any, NamedTuple

from gateway.dialects.common.json_values import Json
from gateway.dialects.common.schemas import definition_of, told_in_words, with_inner_schemas
from gateway.dialects.profiles.profile import Profile

_MAX_OPTIONAL = 24
_MAX_UNIONS = 16
_MAX_STEPS = 50_000
"""How many inner schemas and members are counted in a request, since each `$ref` is followed."""
_ANNOTATIONS = ("title", "description", "default", "$defs", "definitions")
_SHAPES = ("type", "anyOf", "$ref", "enum", "const")
_TAKEN = (*_ANNOTATIONS, *_SHAPES, "properties", "required", "additionalProperties", "items")
_IGNORED = ("$schema", "$id", "$comment", "discriminator")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
_UNTAKEN_IN_A_PATTERN = re.compile(r"\\[0-9bBpPk]|\(\?[=!<]|[{,]\d{3}")


class StrictSchema(NamedTuple):
    schema: Json
    is_looser: bool
    """Whether a constraint is now only told in words."""


class _Unfit(Exception):
    """The schema would mean something else if it were made to fit."""


class StrictSchemas:
    """The strict schemas of one request. They share the limits, and the first to come are served."""

    def __init__(self, profile: Profile) -> None:
        self._are_taken = profile.structured_output
        self._tools_left = profile.max_strict_tools
        self._optional_left = _MAX_OPTIONAL
        self._unions_left = _MAX_UNIONS
        self._steps_left = _MAX_STEPS

    def for_tool(self, schema: Json) -> StrictSchema | None:
        """Returns None if the tool can't be strict."""
        strict = self.for_output(schema) if self._tools_left else None
        if strict is not None:
            self._tools_left -= 1
        return strict

    def for_output(self, schema: Json) -> StrictSchema | None:
        """Returns None if the model can't be held to the schema."""
        if not self._are_taken:
            return None
        fitter = _Fitter(self._steps_left)
        try:
            fitted = fitter.fit(schema)
            fitter.count(fitted, fitted, ())
        except _Unfit:
            return None
        finally:
            self._steps_left = fitter.steps_left
        if fitter.optional > self._optional_left or fitter.unions > self._unions_left:
            return None
        self._optional_left -= fitter.optional
        self._unions_left -= fitter.unions
        return StrictSchema(fitted, fitter.is_looser)


class _Fitter:
    def __init__(self, steps_left: int) -> None:
        self.is_looser = False
        self.optional = 0
        self.unions = 0
        self.steps_left = steps_left

    def fit(self, given: Json) -> Json:
        schema = {name: value for name, value in given.items() if name not in _IGNORED}
        if len(schema.get("allOf") or ()) == 1:
            schema = schema.pop("allOf")[0] | schema
        if "oneOf" in schema and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")
        if _cannot_fit(schema):
            raise _Unfit
        if _is_object(schema):
            schema["additionalProperties"] = False
        untaken = [name for name, value in schema.items() if not _is_taken(name, value)]
        self.is_looser = self.is_looser or bool(untaken)
        return with_inner_schemas(told_in_words(schema, untaken), self.fit)

    def count(self, schema: Any, root: Json, within: tuple[str, ...]) -> None:
        """Counts optional members and unions. `within` are the references that led here."""
        if not isinstance(schema, dict) or self.steps_left <= 0:
            raise _Unfit
        self.steps_left -= 1 + len(schema.get("required") or ())
        reference = schema.get("$ref")
        if reference is not None:
            if reference in within:
                raise _Unfit
            self.count(definition_of(reference, root), root, (*within, reference))
        members = schema.get("properties") or {}
        self.optional += len(members.keys() - set(schema.get("required") or ()))
        self.unions += "anyOf" in schema or isinstance(schema.get("type"), list)
        items = [schema["items"]] if "items" in schema else []
        for inner in (*members.values(), *schema.get("anyOf", ()), *items):
            self.count(inner, root, within)


def _is_object(schema: Json) -> bool:
    kinds = schema.get("type")
    return "properties" in schema or kinds == "object" or (isinstance(kinds, list) and "object" in kinds)


def _cannot_fit(schema: Json) -> bool:
    if schema.keys().isdisjoint(_SHAPES) or not schema.keys().isdisjoint(("allOf", "oneOf", "prefixItems")):
        return True
    if "anyOf" in schema and not schema.keys().isdisjoint(
        ("type", "properties", "items", "required", "enum")
    ):
        return True
    if any(isinstance(value, dict | list) for value in (*schema.get("enum", ()), schema.get("const"))):
        return True
    if not _is_object(schema):
        return False
    # Closing an object that is meant as a map would leave it empty.
    others = schema.get("additionalProperties")
    return (
        bool(others)
        or "patternProperties" in schema
        or (others is not False and not schema.get("properties"))
    )


def _is_taken(keyword: str, value: Any) -> bool:
    if keyword == "format":
        return value in _FORMATS
    if keyword == "minItems":
        return value in (0, 1)
    if keyword == "pattern":
        return not _UNTAKEN_IN_A_PATTERN.search(value)
    return keyword in _TAKEN
