"""The conditions that a policy's rule puts on a tool call's arguments.

A tool may read a value more loosely than we do: "5" as 5, or "yes" as true. So a test has three outcomes:
True, False, and None where it can't tell. The rule decides which way None counts.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from middleware.guardrails.scanner import compile_pattern
from middleware.patterns import matches

Test = Callable[[Any], bool | None]
"""Says whether one value meets a condition, or returns None if it can't tell."""

_COMPARISONS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_OPERATORS = ("equals", "in", "matches", *_COMPARISONS, "exists", "not")
_SPELLED_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}

_ABSENT = object()
"""Stands for the value at a path that the arguments don't have."""
_UNCLEAR = object()
"""Stands for the value at a path that leads into something without members, such as JSON in a string."""


class ArgumentCondition:
    """A condition on the argument at a dotted path. A path through a list leads to several values."""

    def __init__(self, path: str, condition: Any) -> None:
        self._path = _split_path(path)
        self._test = compile_condition(condition)

    def surely_holds(self, arguments: dict[str, Any]) -> bool:
        """Whether every value at the path meets the condition beyond doubt."""
        return all(self._outcomes(arguments))

    def may_hold(self, arguments: dict[str, Any]) -> bool:
        """Whether any value at the path meets the condition, or might."""
        return any(outcome is not False for outcome in self._outcomes(arguments))

    def _outcomes(self, arguments: dict[str, Any]) -> list[bool | None]:
        values = _values_at(self._path, arguments)
        return [None if value is _UNCLEAR else self._test(value) for value in values]


def compile_condition(condition: Any) -> Test:
    """Makes the test for a value to equal, a list of such, or a mapping of operators that must all hold.

    Raises `ValueError` for a condition that is invalid.
    """
    if not isinstance(condition, Mapping):
        return _compile_operator("in", condition)
    if not condition:
        raise ValueError(f"a condition needs one of: {', '.join(_OPERATORS)}")
    tests = [_compile_operator(name, operand) for name, operand in condition.items()]

    def all_hold(value: Any) -> bool | None:
        outcomes = [test(value) for test in tests]
        if False in outcomes:
            return False
        if None in outcomes:
            return None
        return True

    return all_hold


def as_list(given: Any) -> list[Any]:
    """Returns a list for what a rule may give as one value or as several."""
    return list(given) if isinstance(given, list | tuple) else [given]


def _compile_operator(name: str, operand: Any) -> Test:
    if name == "not":
        return _negation(compile_condition(operand))
    if name == "exists":
        return _existence(operand)
    if name in _COMPARISONS:
        return _only_if_present(_comparison(name, operand))
    if name == "matches":
        return _only_if_present(_regex_search(operand))
    if name in ("in", "equals"):
        return _only_if_present(_membership(operand, wildcards=name == "in"))
    raise ValueError(
        f"`{str(name)[:20]}` is not one of: {', '.join(_OPERATORS)}; a nested argument is written a.b"
    )


def _negation(inner: Test) -> Test:
    def test(value: Any) -> bool | None:
        outcome = inner(value)
        return None if outcome is None else not outcome

    return test


def _existence(wanted: Any) -> Test:
    if not isinstance(wanted, bool):
        raise ValueError("`exists` is true or false")

    def test(value: Any) -> bool:
        exists = value is not _ABSENT and value is not None
        return exists == wanted

    return test


def _only_if_present(inner: Test) -> Test:
    def test(value: Any) -> bool | None:
        return False if value is _ABSENT else inner(value)

    return test


def _comparison(name: str, operand: Any) -> Test:
    compare = _COMPARISONS[name]
    bound = _as_number(operand)
    if bound is None:
        raise ValueError(f"`{name}` takes a number")

    def test(value: Any) -> bool | None:
        number = _as_number(value)
        return None if number is None else bool(compare(number, bound))

    return test


def _regex_search(operand: Any) -> Test:
    regex = compile_pattern(str(operand))

    def test(value: Any) -> bool | None:
        if not isinstance(value, str):
            return None
        return regex.search(value.encode(errors="replace")) is not None

    return test


def _membership(operand: Any, wildcards: bool) -> Test:
    choices = as_list(operand)
    if not choices or any(isinstance(choice, Mapping | list) for choice in choices):
        raise ValueError("expected a text, a number, true or false, or a list of those")

    def test(value: Any) -> bool | None:
        outcomes = [_equals(value, choice, wildcards) for choice in choices]
        if True in outcomes:
            return True
        if None in outcomes:
            return None
        return False

    return test


def _equals(value: Any, choice: Any, wildcards: bool) -> bool | None:
    if value is None or choice is None:
        return value is choice
    if isinstance(value, dict):
        return None
    if isinstance(choice, bool):
        return _equals_boolean(value, choice)
    if isinstance(choice, str):
        return _equals_text(value, choice, wildcards)
    number = _as_number(value)
    if number is None:
        return None
    return number == _as_number(choice)


def _equals_boolean(value: Any, choice: bool) -> bool | None:
    """A tool may take any value for either boolean, unless it plainly spells the other."""
    if isinstance(value, bool):
        return value is choice
    spelled = _SPELLED_BOOLEANS.get(str(value))
    if spelled is not None and spelled is not choice:
        return False
    return None


def _equals_text(value: Any, choice: str, wildcards: bool) -> bool | None:
    """A tool may take a number for its digits, and may spell a boolean in any way."""
    same = matches(choice, str(value)) if wildcards else choice == str(value)
    if isinstance(value, str):
        return same
    if same or isinstance(value, bool):
        return None
    return False


def _as_number(value: Any) -> Decimal | None:
    """Returns the finite number that a number or a text stands for, if it stands for one."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = Decimal(str(value))
    except (ArithmeticError, ValueError):
        return None
    return number if number.is_finite() else None


def _split_path(path: str) -> list[str]:
    """Letter case is ignored, as a tool written in Go would ignore it."""
    return path.casefold().split(".")


def _values_at(path: Sequence[str], node: Any) -> list[Any]:
    """Returns every value at a path, or else `_ABSENT` alone. A list stands for each of its items."""
    found = []
    if isinstance(node, list | tuple):
        for item in node:
            found += _values_at(path, item)
    elif not path:
        found.append(node)
    elif isinstance(node, Mapping):
        for name, inner in node.items():
            steps = _split_path(str(name))  # a member's own name may have dots
            if list(path[: len(steps)]) == steps:
                found += _values_at(path[len(steps) :], inner)
    elif node is not None:
        found.append(_UNCLEAR)
    return found or [_ABSENT]
