"""A Python function as a tool, with a schema from its type hints and its docstring."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints

import docstring_parser
import msgspec

from middleware.context import ToolCall
from middleware.threads import Threads
from middleware.tools import DEFAULT_CONCURRENCY, Tool

_DEFAULT_THREADS = 64
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def tool(
    function: Callable[..., Any], *, name: str | None = None, description: str | None = None, **options: Any
) -> Tool:
    """A parameter of the type `ToolCall` is given the call's context, and is not shown to the model."""
    described = function.func if isinstance(function, partial) else function
    if not inspect.isroutine(described):
        described = described.__call__  # type: ignore[operator]
    bound = function.keywords if isinstance(function, partial) else {}
    hints, fields, context_names = get_type_hints(described, include_extras=True), [], []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise ValueError(f"its parameter `{parameter.name}` can't be given by name")
        if hints.get(parameter.name) is ToolCall:
            context_names.append(parameter.name)
        elif parameter.kind not in _VARIADIC and parameter.name not in bound:
            default = msgspec.UNSET if parameter.default is not parameter.empty else msgspec.NODEFAULT
            fields.append((parameter.name, hints.get(parameter.name, Any), default))
    shape = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)

    def check(arguments: dict[str, Any]) -> dict[str, Any]:
        converted = msgspec.convert(arguments, shape, dec_hook=_from_pydantic)
        return {name: getattr(converted, name) for name in arguments}

    is_async = inspect.iscoroutinefunction(described)
    options.setdefault("concurrency", DEFAULT_CONCURRENCY if is_async else _DEFAULT_THREADS)
    threads = Threads(options["concurrency"])

    async def run(call: ToolCall) -> Any:
        keywords = check(call.arguments) | dict.fromkeys(context_names, call)
        if is_async:
            return await function(**keywords)
        result = await threads.run(partial(function, **keywords))
        return await result if inspect.isawaitable(result) else result

    docstring = docstring_parser.parse(inspect.getdoc(described) or "")
    schema = _schema(shape, {each.arg_name: each.description for each in docstring.params})
    description = (docstring.description or "").strip() if description is None else description
    own_name = getattr(function, "__name__", None) or described.__name__
    return Tool(name or own_name, description, schema, run, check, **options)


def _schema(shape: type, meanings: dict[str, str | None]) -> dict[str, Any]:
    definitions: dict[str, Any] = {}

    def of_pydantic(kind: Any) -> dict[str, Any]:
        if not hasattr(kind, "model_json_schema"):
            raise ValueError(f"its type `{kind.__name__}` has no JSON form")
        schema: dict[str, Any] = kind.model_json_schema()
        definitions.update(schema.pop("$defs", {}))
        return schema

    (root,), components = msgspec.json.schema_components([shape], schema_hook=of_pydantic)
    schema: dict[str, Any] = components.pop(root["$ref"].rpartition("/")[2])
    del schema["title"]
    for name, about in schema["properties"].items():
        if meanings.get(name):
            about.setdefault("description", meanings[name])
    return schema | {"$defs": components | definitions} if components or definitions else schema


def _from_pydantic(kind: Any, value: Any) -> Any:
    return kind.model_validate(value)
