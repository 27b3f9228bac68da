"""A client's tools as plain functions, which every target has, and the way back from a call.

A tool gets the same name at each call of a conversation, so that the provider's prompt cache keeps hitting.
"""

import hashlib
from collections.abc import Container, Iterable
from typing import Any

import msgspec

from gateway.dialects.common.json_values import (
    MAX_TOOL_NAME,
    PARAGRAPH,
    Json,
    decode,
    encode,
    safe_name,
    safe_tool_name,
)

_MAX_GIVEN_NAME = 1_024
_DIGEST_LENGTH = 8
_FREE_TEXT_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}
_MAPS_OF_SCHEMAS = ("properties", "$defs", "definitions")


class ClientTool(msgspec.Struct, frozen=True):
    """A tool as its client knows it."""

    name: str
    namespace: str = ""
    kind: str = "function"
    """Or `custom`, which takes free text, or `tool_search`."""


class Function(msgspec.Struct, frozen=True):
    """A tool as its model is told of it."""

    name: str
    description: str | None
    parameters: Json
    strict: bool | None = None
    encodings: dict[str, bytes] | None = None
    """Where a hosted agent's tool keeps its JSON by dialect, so that it is encoded once."""

    def fields(self, schema_field: str = "parameters") -> Json:
        """Returns the fields that every dialect has. They differ only in their name for the schema."""
        fields: Json = {"name": self.name}
        if self.description is not None:
            fields["description"] = self.description
        fields[schema_field] = self.parameters
        if self.strict:
            fields["strict"] = True
        return fields


class Toolset:
    """The functions of one request, by the names that the model sees."""

    def __init__(self, functions: Iterable[Function] = ()) -> None:
        self.functions = {function.name: function for function in functions}
        self._client_tools: dict[str, ClientTool] = {}
        self._names: dict[tuple[str, str], str] = {}

    def add(self, tool: ClientTool, description: Any, parameters: Any, strict: Any = False) -> str:
        """Returns the model's name for the tool."""
        name = self.name_of(tool.name, tool.namespace)
        self._client_tools[name] = tool
        schema = parameters or {"properties": {}}
        if tool.kind == "custom":
            schema = _FREE_TEXT_SCHEMA
        elif "type" not in schema:
            schema = {"type": "object"} | schema
        self.functions[name] = Function(name, description or None, schema, bool(strict))
        return name

    def name_of(self, name: str, namespace: str = "") -> str:
        """Returns the model's name for a tool. One that is odd, long or taken gets a digest at its end."""
        known = self._names.get((namespace, name))
        if known is not None:
            return known
        if len(namespace) + len(name) > _MAX_GIVEN_NAME:
            raise ValueError
        flat = f"{namespace}__{name}" if namespace else name
        if flat != safe_tool_name(flat) or flat in self._client_tools:
            digest = hashlib.sha256(encode((namespace, name))).hexdigest()[:_DIGEST_LENGTH]
            room = MAX_TOOL_NAME - _DIGEST_LENGTH - 1
            flat = f"{safe_name(flat)[-room:]}_{digest}"
        self._names[namespace, name] = flat
        self._client_tools[flat] = ClientTool(name, namespace)
        return flat

    def client_tool(self, name: str) -> ClientTool:
        """Returns the tool that the model calls by `name`."""
        return self._client_tools.get(name) or ClientTool(name)

    def keep_only(self, names: Container[str]) -> None:
        """Forgets the other functions. Calls to them are still traced back to the client's tools."""
        self.functions = {name: function for name, function in self.functions.items() if name in names}


def with_grammar(description: str, grammar: Json) -> str:
    """A function's argument can't be held to a grammar, but its model can be told of it."""
    definition = grammar.get("definition")
    if not definition:
        return description
    told = f"The input follows this {grammar.get('syntax')} grammar:\n{definition}"
    return f"{description}{PARAGRAPH}{told}" if description else told


def as_arguments(free_text: str) -> str:
    """Returns a custom tool's input as the arguments of the function that stands for it."""
    return encode({"input": free_text}).decode()


def free_text_in(arguments: str) -> str:
    """The reverse of `as_arguments`."""
    try:
        text = decode(arguments.encode()).get("input")
    except (ValueError, RecursionError):
        return ""  # It was cut off, and half of a script must not be run.
    return text if isinstance(text, str) else arguments


def is_closed(schema: Any) -> bool:
    """OpenAI's strict mode takes only objects that require all of their members and allow no others."""
    if isinstance(schema, list):
        return all(map(is_closed, schema))
    if not isinstance(schema, dict):
        return True
    if schema.get("type") == "object" or "properties" in schema:
        if schema.get("additionalProperties") is not False:
            return False
        if set(schema.get("required") or ()) != set(schema.get("properties") or ()):
            return False
    for name, inner in schema.items():
        if name in _MAPS_OF_SCHEMAS:
            inner = list(inner.values())
        if not is_closed(inner):
            return False
    return True
