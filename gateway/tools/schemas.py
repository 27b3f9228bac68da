"""Checks arguments against a JSON Schema."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any


def checker_of(schema: Mapping[str, Any]) -> Callable[[dict[str, Any]], None]:
    """It and its result both raise `ValueError`. A `$ref` to another document is never fetched."""
    import jsonschema  # a tenth of a second, which a config without such tools shouldn't pay
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise ValueError("the parameters must be a JSON Schema of `type: object`")
    kind: Any = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(dict(schema), format_checker=None)
    except jsonschema.SchemaError as error:
        raise ValueError(f"the parameters are not a valid JSON Schema at {error.json_path}") from None

    def pattern(validator: Any, pattern: str, *rest: Any) -> Iterator[Any]:
        with suppress(re.error):  # JavaScript has forms that Python lacks, and the tool will check those
            yield from kind.VALIDATORS["pattern"](validator, pattern, *rest)

    extended = jsonschema.validators.extend(kind, {"pattern": pattern})  # type: ignore[no-untyped-call]
    validator = extended(schema, registry=Registry())

    def check(arguments: dict[str, Any]) -> None:
        try:
            error = jsonschema.exceptions.best_match(validator.iter_errors(arguments))
        except re.error:
            raise ValueError("The schema has a pattern of names that can't be checked.") from None
        except Unresolvable:
            raise ValueError("The schema refers to a part that it doesn't have.") from None
        if error is not None:
            raise ValueError(f"At {error.json_path}: {error.message}")

    return check
