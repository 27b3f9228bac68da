"""A Python function as a tool, with a schema from its type hints and its docstring."""

import inspect
from collections.abc import Callable, Generator
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple, get_type_hints

import docstring_parser
import msgspec

from middleware.context import ToolCall
from middleware.threads import Threads
from middleware.tools import DEFAULT_CONCURRENCY, Tool

_DEFAULT_THREADS = 64
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_REQUIRED = inspect.Parameter.empty

Json = dict[str, Any]


class _Parameter(NamedTuple):
    name: str
    kind: Any
    default: Any


def tool(
    function: Callable[..., Any], *, name: str | None = None, description: str | None = None, **options: Any
) -> Tool:
    """A parameter of the type `ToolCall` is given the call's context, and is not shown to the model."""
    described = function.func if isinstance(function, partial) else function
    if not inspect.isroutine(described):
        described = described.__call__  # type: ignore[operator]
    if inspect.isasyncgenfunction(described):
        raise ValueError("a tool returns its result, and this one yields")
    parameters, context_names = _parameters(function, get_type_hints(described, include_extras=True))
    schema, check = (_by_pydantic if any(map(_speaks_pydantic, parameters)) else _by_msgspec)(parameters)
    docstring = docstring_parser.parse(inspect.getdoc(described) or "")
    for each in docstring.params:
        if each.description and each.arg_name in schema["properties"]:
            schema["properties"][each.arg_name].setdefault("description", each.description)

    is_async = inspect.iscoroutinefunction(described)
    threads = Threads(
        options.setdefault("concurrency", DEFAULT_CONCURRENCY if is_async else _DEFAULT_THREADS)
    )

    async def run(call: ToolCall) -> Any:
        keywords = check(call.arguments) | dict.fromkeys(context_names, call)
        if is_async:
            return _whole(await function(**keywords))
        result = await threads.run(lambda: _whole(function(**keywords)))
        return await result if inspect.isawaitable(result) else result

    description = (docstring.description or "").strip() if description is None else description
    own_name = getattr(function, "__name__", None) or described.__name__
    return Tool(name or own_name, description, schema, run, check, **options)


def _parameters(function: Callable[..., Any], hints: Json) -> tuple[list[_Parameter], list[str]]:
    """Those that the model fills, and the names of those that take the context."""
    parameters, context_names = [], []
    bound = function.keywords if isinstance(function, partial) else {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise ValueError(f"its parameter `{name}` can't be given by name")
        if hints.get(name) in (ToolCall, ToolCall | None):
            context_names.append(name)
        elif parameter.kind not in _VARIADIC and name not in bound:
            parameters.append(_Parameter(name, hints.get(name, Any), parameter.default))
    return parameters, context_names


def _by_msgspec(parameters: list[_Parameter]) -> tuple[Json, Callable[[Json], Json]]:
    definitions: Json = {}

    def of_other_type(kind: Any) -> Json:
        if issubclass(kind, PurePath):
            return {"type": "string"}
        schema: Json = kind.model_json_schema()
        definitions.update(schema.pop("$defs", {}))
        return schema

    for name, kind, _ in parameters:
        try:
            msgspec.json.schema(kind, schema_hook=of_other_type)
        except (AttributeError, TypeError):
            raise ValueError(f"the type of its parameter `{name}` has no JSON form") from None
    fields = [
        (name, kind, msgspec.NODEFAULT if default is _REQUIRED else msgspec.UNSET)
        for name, kind, default in parameters
    ]
    shape = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
    (root,), components = msgspec.json.schema_components([shape], schema_hook=of_other_type)
    schema: Json = components.pop(root["$ref"].rpartition("/")[2])
    del schema["title"]

    def check(arguments: Json) -> Json:
        converted = msgspec.convert(arguments, shape, dec_hook=_to_other_type)
        return {name: getattr(converted, name) for name in arguments}

    return schema | {"$defs": components | definitions} if components or definitions else schema, check


def _to_other_type(kind: Any, value: Any) -> Any:
    return kind(value) if issubclass(kind, PurePath) else kind.model_validate(value)


def _speaks_pydantic(parameter: _Parameter) -> bool:
    """As with `Field(gt=0)`, which msgspec would pass over."""
    written = f"{parameter.kind!r} {type(parameter.default)!r}"
    marks = getattr(parameter.kind, "__metadata__", ())
    return "FieldInfo" in written or any(
        type(mark).__module__.startswith(("pydantic", "annotated_types")) for mark in marks
    )


def _by_pydantic(parameters: list[_Parameter]) -> tuple[Json, Callable[[Json], Json]]:
    import pydantic  # the tool's own module has, so it is there

    fields: Json = {
        name: (kind, ... if default is _REQUIRED else default) for name, kind, default in parameters
    }
    shape = pydantic.create_model("Arguments", __config__=pydantic.ConfigDict(extra="forbid"), **fields)
    schema: Json = shape.model_json_schema()
    del schema["title"]
    return schema, lambda arguments: dict(shape.model_validate(arguments))


def _whole(result: Any) -> Any:
    return list(result) if isinstance(result, Generator) else result
