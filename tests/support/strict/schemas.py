"""What each provider refuses in a JSON Schema.

Anthropic: platform.claude.com/docs/en/build-with-claude/structured-outputs/schema-rules. OpenAI's rules are
as its errors word them, and are assumed where no recorded exchange shows one.
"""

import re

from tests.support.strict.shapes import require

_COMBINERS = ("anyOf", "oneOf", "allOf")
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_NOT_FOR_CLAUDE = {"oneOf", "not", "minLength", "maxLength", "maxItems", "uniqueItems", "contains"}
_NOT_FOR_CLAUDE |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_NOT_FOR_OPENAI = {"oneOf", "allOf", "not", "if", "then", "else", "dependentRequired", "dependentSchemas"}
_NOT_FOR_OPENAI |= {"uniqueItems", "contains", "propertyNames", "minProperties", "maxProperties"}
_LOOKAROUND = r"\(\?<?[=!]"


def subschemas(schema):
    if not isinstance(schema, dict):
        return
    yield schema
    inner = [schema.get(name) for name in ("items", "additionalProperties", "not", "propertyNames")]
    for name in ("properties", "$defs", "definitions"):
        inner += (schema.get(name) or {}).values()
    for name in (*_COMBINERS, "prefixItems"):
        inner += schema.get(name) or ()
    for each in inner:
        yield from subschemas(each)


def check_claude_tool(schema, where):
    require(schema.get("type") == "object", f"{where}.type: Input should be 'object'")
    flat = schema.keys().isdisjoint(_COMBINERS)
    require(flat, f"{where}: input_schema does not support oneOf, allOf, or anyOf at the top level")


def check_claude_strict(schema, where):
    require(not _is_recursive(schema, schema, ()), f"{where}: Recursive schemas are not supported")
    for node in subschemas(schema):
        unsupported = sorted(node.keys() & _NOT_FOR_CLAUDE)
        require(not unsupported, f"{where}: properties {', '.join(unsupported)} are not supported")
        require(node.get("minItems", 0) <= 1, f"{where}: 'minItems' other than 0 or 1 is not supported")
        known = node.get("format", "uri") in {*_FORMATS, "uri"}
        require(known, f"{where}: format {node.get('format')!r} is not supported")
        mixed = "anyOf" in node and ("type" in node or "properties" in node)
        require(not mixed, f"{where}: 'anyOf' is not supported beside 'type' or 'properties'")
        plain = not any(isinstance(each, dict | list) for each in node.get("enum", ()))
        require(plain, f"{where}: complex types in 'enum' are not supported")
        beyond = re.search(rf"{_LOOKAROUND}|(?<!\\)\\[bB1-9]", node.get("pattern", ""))
        require(not beyond, f"{where}: unsupported regex feature in 'pattern'")
        closed = not _is_object(node) or node.get("additionalProperties") is False
        require(closed, f"{where}: For 'object' type, 'additionalProperties' must be explicitly set to false")


def check_claude_complexity(schemas):
    optional = unions = 0
    for node in (node for schema in schemas for node in subschemas(schema)):
        for name, each in (node.get("properties") or {}).items():
            optional += name not in node.get("required", ())
            unions += isinstance(each, dict) and ("anyOf" in each or isinstance(each.get("type"), list))
    require(optional <= 24, f"Schemas contains too many optional parameters ({optional}). The limit is 24.")
    require(
        unions <= 16, f"Schemas contains too many parameters with union types ({unions}). The limit is 16."
    )


def check_openai(schema, where, *, strict, is_tool=True):
    invalid = f"Invalid schema for {where}:"
    if schema and (strict or is_tool):
        flat = schema.get("type") == "object" and schema.keys().isdisjoint((*_COMBINERS, "enum", "not"))
        require(
            flat, f"{invalid} schema must have type 'object' and no 'oneOf'/'anyOf'/'allOf' at the top level."
        )
    for node in subschemas(schema):
        require(not re.search(r"\\[pP]\{", node.get("pattern", "")), f"{invalid} a pattern is not a 'regex'.")
        listed = node.get("type") != "array" or "items" in node or "prefixItems" in node
        require(listed, f"{invalid} array schema missing items.")
        if strict:
            _check_openai_strict(node, invalid)


def _check_openai_strict(node, invalid):
    unsupported = sorted(node.keys() & _NOT_FOR_OPENAI)
    require(not unsupported, f"{invalid} {unsupported} is not permitted.")
    require(
        node.get("format", "date") in _FORMATS, f"{invalid} {node.get('format')!r} is not a valid format."
    )
    require(not re.search(_LOOKAROUND, node.get("pattern", "")), f"{invalid} lookaround is not supported.")
    require("$ref" not in node or len(node) == 1 or "$defs" in node, f"{invalid} $ref cannot have keywords.")
    if _is_object(node):
        closed = node.get("additionalProperties") is False
        require(closed, f"{invalid} 'additionalProperties' is required to be supplied and to be false.")
        whole = set(node.get("required", ())) == set(node.get("properties", ()))
        require(whole, f"{invalid} 'required' is required to be an array including every key in properties.")


def _is_object(node):
    kind = node.get("type")
    return kind == "object" or (isinstance(kind, list) and "object" in kind)


def _is_recursive(node, root, followed):
    body = {name: each for name, each in node.items() if name not in ("$defs", "definitions")}
    for reference in {each["$ref"] for each in subschemas(body) if "$ref" in each}:
        target = root
        for step in reference.split("/")[1:]:
            target = target.get(step, {})
        if reference in followed or _is_recursive(target, root, (*followed, reference)):
            return True
    return False
