"""Checks arguments against a JSON Schema."""

from collections.abc import Callable, Mapping
from typing import Any


def checker_of(schema: Mapping[str, Any]) -> Callable[[dict[str, Any]], None]:
    """It and its result both raise `ValueError`. A `$ref` to another document is never fetched."""
    import jsonschema  # a tenth of a second, which a config without such tools shouldn't pay
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise ValueError("the parameters must be a JSON Schema of `type: object`")
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(dict(schema))
    except jsonschema.SchemaError as error:
        raise ValueError(f"the parameters are not a valid JSON Schema at {error.json_path}") from None
    validator = kind(schema, registry=Registry())

    def check(arguments: dict[str, Any]) -> None:
        try:
            error = jsonschema.exceptions.best_match(validator.iter_errors(arguments))
        except Unresolvable:
            raise ValueError("The schema refers to a part that it doesn't have.") from None
        if error is not None:
            raise ValueError(f"At {error.json_path}: {error.message}")

    return check
