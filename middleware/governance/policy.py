"""Ordered rules on who calls which tool with what. The first that matches decides, and none allows.

Where it is unclear whether an argument matches, a rule that restricts does and a rule that allows doesn't.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from middleware.context import ToolCall
from middleware.guardrails.scanner import compile_pattern
from middleware.patterns import matches, matches_any

EFFECTS = ("allow", "require_approval", "deny")
"""From the mildest."""
_KEYS = ("team", "agent", "tool", "arguments", "effect", "reason", "name")
_COMPARISONS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_OPERATORS = ("equals", "in", "matches", *_COMPARISONS, "exists", "not")
_ABSENT = object()
_UNCLEAR = object()
"""Where a path meets a value that has no members, such as JSON in a string."""
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}

Test = Callable[[Any], bool | None]
"""None if it can't tell."""


class Decision(NamedTuple):
    effect: str
    rule: str = ""
    reason: str = ""


ALLOWED = Decision("allow")


class PolicyRule:
    def __init__(self, rule: Mapping[str, Any], place: str) -> None:
        if unknown := rule.keys() - _KEYS:
            raise ValueError(f"a policy's rule has no key `{min(unknown)}`; it has: {', '.join(_KEYS)}")
        if rule.get("effect") not in EFFECTS:
            raise ValueError(f"a rule's `effect` is one of: {', '.join(EFFECTS)}")
        self.decision = Decision(rule["effect"], rule.get("name") or place, rule.get("reason", ""))
        self._names = [(field, _listed(rule[field])) for field in ("team", "agent", "tool") if field in rule]
        self._tests = [
            (path.casefold().split("."), test_of(each)) for path, each in rule.get("arguments", {}).items()
        ]

    def concerns(self, call: ToolCall) -> bool:
        return all(matches_any(patterns, getattr(call, field)) for field, patterns in self._names)

    def holds_for(self, arguments: dict[str, Any]) -> bool:
        outcomes = (
            [None if value is _UNCLEAR else test(value) for value in _values_at(path, arguments)]
            for path, test in self._tests
        )
        if self.decision.effect == "allow":
            return all(all(each) for each in outcomes)
        return all(any(outcome is not False for outcome in each) for each in outcomes)


class Policy:
    def __init__(self, rules: Iterable[Mapping[str, Any]] = (), place: str = "policy") -> None:
        self.rules = [PolicyRule(rule, f"{place}[{index}]") for index, rule in enumerate(rules)]

    def decide(self, call: ToolCall) -> Decision:
        found = (
            rule.decision for rule in self.rules if rule.concerns(call) and rule.holds_for(call.arguments)
        )
        return next(found, ALLOWED)


def strictest(policies: Iterable[Policy], call: ToolCall) -> Decision:
    decisions = (policy.decide(call) for policy in policies)
    return max(decisions, key=lambda each: EFFECTS.index(each.effect), default=ALLOWED)


def test_of(condition: Any) -> Test:
    """A value to equal, a list of them, or a mapping of operators that must all hold."""
    if not isinstance(condition, Mapping):
        return _operator("in", condition)
    if not (tests := [_operator(name, operand) for name, operand in condition.items()]):
        raise ValueError(f"a condition needs one of: {', '.join(_OPERATORS)}")

    def together(value: Any) -> bool | None:
        outcomes = [test(value) for test in tests]
        return False if False in outcomes else None if None in outcomes else True

    return together


def _operator(name: str, operand: Any) -> Test:
    if name == "not":
        inner = test_of(operand)
        return lambda value: None if (outcome := inner(value)) is None else not outcome
    if name == "exists":
        if not isinstance(operand, bool):
            raise ValueError("`exists` is true or false")
        return lambda value: (value is not _ABSENT and value is not None) == operand
    test = _on_a_value(name, operand)
    return lambda value: False if value is _ABSENT else test(value)


def _on_a_value(name: str, operand: Any) -> Test:
    if name in _COMPARISONS:
        if (bound := _number(operand)) is None:
            raise ValueError(f"`{name}` takes a number")
        return lambda value: None if (number := _number(value)) is None else _COMPARISONS[name](number, bound)
    if name == "matches":
        regex = compile_pattern(str(operand))
        return lambda value: (
            regex.search(value.encode(errors="replace")) is not None if isinstance(value, str) else None
        )
    if name not in ("in", "equals"):
        raise ValueError(
            f"`{str(name)[:20]}` is not one of: {', '.join(_OPERATORS)}; a nested argument is written a.b"
        )
    choices = _listed(operand)
    if not choices or any(isinstance(each, Mapping | list) for each in choices):
        raise ValueError("expected a text, a number, true or false, or a list of those")

    def is_one(value: Any) -> bool | None:
        outcomes = [_equals(value, choice, patterns=name == "in") for choice in choices]
        return True if True in outcomes else None if None in outcomes else False

    return is_one


def _equals(value: Any, choice: Any, patterns: bool) -> bool | None:
    """A tool may well take "5" for 5, and "yes" for true."""
    if value is None or choice is None:
        return value is choice
    if isinstance(value, dict):
        return None
    if isinstance(choice, bool):
        if isinstance(value, bool):
            return value is choice
        return None if _TRUTHS.get(str(value), choice) is choice else False
    if isinstance(choice, str):
        same = matches(choice, str(value)) if patterns else choice == str(value)
        if isinstance(value, str):
            return same
        return None if same or isinstance(value, bool) else False
    return None if (number := _number(value)) is None else number == _number(choice)


def _number(value: Any) -> Decimal | None:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ArithmeticError, ValueError):
            return number if (number := Decimal(str(value))).is_finite() else None
    return None


def _values_at(path: Sequence[str], node: Any) -> list[Any]:
    """A list stands for each of its items. Letter case is ignored, as a tool written in Go would."""
    if isinstance(node, list | tuple):
        return [value for item in node for value in _values_at(path, item)] or [_ABSENT]
    if not path:
        return [node]
    if not isinstance(node, Mapping):
        return [_ABSENT if node is None else _UNCLEAR]
    found = []
    for name, inner in node.items():
        if list(path[: len(steps := str(name).casefold().split("."))]) == steps:
            found += _values_at(path[len(steps) :], inner)
    return found or [_ABSENT]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]
