"""A client's tools as plain functions, which every target has, and the way back from a call."""

import hashlib
from typing import Any, NamedTuple

from gateway.dialects.conversation.base import Json, decode, encode, fit

_LONGEST_NAME = 64
_LONGEST_GIVEN = 1_024
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}
_MEMBERS = ("properties", "$defs", "definitions")


class Origin(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str = ""
    kind: str = "function"
    """Or `custom`, which takes free text, or `tool_search`."""


class Toolset:
    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}
        self._origins: dict[str, Origin] = {}
        self._names: dict[tuple[str, str], str] = {}

    def add(self, origin: Origin, description: Any, parameters: Any, strict: Any = False) -> None:
        self._origins[name := self.name_of(origin.name, origin.namespace)] = origin
        schema = _FREE_TEXT if origin.kind == "custom" else parameters or {"properties": {}}
        self.functions[name] = {
            "name": name,
            **({"description": description} if description else {}),
            "parameters": schema if "type" in schema else {"type": "object"} | schema,
            **({"strict": True} if strict else {}),
        }

    def name_of(self, name: str, namespace: str = "") -> str:
        """The target's name for it, which is the same at each call of a conversation."""
        if (known := self._names.get((namespace, name))) is None:
            if len(namespace) + len(name) > _LONGEST_GIVEN:
                raise ValueError
            known = f"{namespace}__{name}" if namespace else name
            if known != fit(known)[:_LONGEST_NAME] or known in self._origins:
                digest = hashlib.sha256(encode((namespace, name))).hexdigest()[:8]
                known = f"{fit(known)[-(_LONGEST_NAME - 9) :]}_{digest}"
            self._names[namespace, name] = known
            self._origins[known] = Origin(name, namespace)
        return known

    def origin_of(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)

    def keep_only(self, names: set[str]) -> None:
        self.functions = {name: each for name, each in self.functions.items() if name in names}


def with_grammar(description: Any, grammar: Json) -> str:
    """A function's argument can't be held to a grammar, but its model can be told of it."""
    if not (definition := grammar.get("definition")):
        return description or ""
    told = f"The input follows this {grammar.get('syntax')} grammar:\n{definition}"
    return f"{description}\n\n{told}" if description else told


def as_arguments(free_text: str) -> str:
    return encode({"input": free_text}).decode()


def free_text_in(arguments: str) -> str:
    try:
        text = decode(arguments.encode()).get("input")
    except (ValueError, RecursionError):
        return ""  # it was cut off, and half of a script must not be run
    return text if isinstance(text, str) else arguments


def is_closed(schema: Any) -> bool:
    """OpenAI's strict mode takes only objects that require all of their members and allow no others."""
    if isinstance(schema, list):
        return all(map(is_closed, schema))
    if not isinstance(schema, dict):
        return True
    if (schema.get("type") == "object" or "properties" in schema) and (
        schema.get("additionalProperties") is not False
        or set(schema.get("required") or ()) != set(schema.get("properties") or ())
    ):
        return False
    return all(is_closed([*inner.values()] if name in _MEMBERS else inner) for name, inner in schema.items())
