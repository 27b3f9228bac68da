"""Every released Python name is still there, and takes every call that it took.

In `released/python.txt`, `name=...` is a parameter with a default. A class's line is its constructor.
"""

import ast
import inspect
import pkgutil
from inspect import Parameter

import msgspec
import pytest

from middleware import Refusal, Reply, Request, Sink, Tap, UpstreamError
from middleware.testing import ScriptedModel
from tests.promises.surface import released

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def find(path):
    module, _, name = path.partition(":")
    found = pkgutil.resolve_name(module)
    for step in name.split("."):
        found = getattr(found, step)
    return found


def parse_parameters(text):
    """From `(a, b=..., *, c)`."""
    function = ast.parse(f"lambda {text[1:-1]}: None", mode="eval")
    return list(inspect.signature(eval(compile(function, "python.txt", "eval"))).parameters.values())


def parameters_of(function):
    try:
        return list(inspect.signature(function).parameters.values())
    except NameError:
        return parameters_of_struct(function)


def parameters_of_struct(struct):
    """msgspec gives no signature when a field's type is imported only for type checking."""
    names = struct.__struct_fields__
    defaults = [msgspec.NODEFAULT] * (len(names) - len(struct.__struct_defaults__))
    defaults += struct.__struct_defaults__
    parameters = []
    for name, default in zip(names, defaults, strict=True):
        kind = Parameter.POSITIONAL_OR_KEYWORD if name in struct.__match_args__ else Parameter.KEYWORD_ONLY
        shown = Parameter.empty if default is msgspec.NODEFAULT else ...
        parameters.append(Parameter(name, kind, default=shown))
    return parameters


def breaks(before, now):
    """The ways in which a call that fitted the parameters `before` may not fit those of `now`."""
    found = []
    by_name = {each.name: each for each in now}
    kept = set()
    for position, old in enumerate(before):
        if old.kind in VARIADIC:
            if old.kind not in [each.kind for each in now]:
                found.append(f"{old} is gone")
            continue
        new = by_name.get(old.name)
        if new is None:
            found.append(f"{old.name} is gone")
            continue
        kept.add(new.name)
        if new.kind not in (old.kind, Parameter.POSITIONAL_OR_KEYWORD):
            found.append(f"{old.name} is now {new.kind.description}")
        elif old.kind in POSITIONAL and now.index(new) != position:
            found.append(f"{old.name} has moved")
        if old.default is not Parameter.empty and new.default is Parameter.empty:
            found.append(f"{old.name} has lost its default")
    took_any_number = Parameter.VAR_POSITIONAL in [each.kind for each in before]
    for new in now:
        if new.name in kept or new.kind in VARIADIC:
            continue
        if new.default is Parameter.empty:
            found.append(f"{new.name} is new and required")
        elif took_any_number and new.kind in POSITIONAL:
            found.append(f"{new.name} takes one of the variadic arguments")
    return found


def faults_of(fact):
    is_async = fact.startswith("async ")
    path, bracket, rest = fact.removeprefix("async ").partition("(")
    try:
        found = find(path)
    except (ImportError, AttributeError) as error:
        return [str(error)]
    if not bracket:
        return []
    faults = breaks(parse_parameters(bracket + rest), parameters_of(found))
    if is_async and not inspect.iscoroutinefunction(found):
        faults.append("it is no longer async")
    if not is_async and inspect.iscoroutinefunction(found):
        faults.append("it has become async")
    return faults


def test_names_and_parameters_are_kept():
    broken = [f"{fact}: {fault}" for fact in released("python") for fault in faults_of(fact)]
    assert broken == []


def test_exported_names_are_still_exported():
    lost = []
    for fact in released("python"):
        module, _, name = fact.removeprefix("async ").partition("(")[0].partition(":")
        is_exported = module != "gateway.cli" and "." not in name
        if is_exported and name not in pkgutil.resolve_name(module).__all__:
            lost.append(f"{module}:{name}")
    assert lost == []


def test_classes_keep_their_bases():
    pairs = [fact.split(" is a ") for fact in released("python_bases")]
    assert [pair for pair in pairs if not issubclass(find(pair[0]), find(pair[1]))] == []


def test_attributes_that_constructors_set_are_kept():
    refusal = Refusal("No.", code="not_allowed", status=418, retry_after=2, limit="org:requests/min")
    assert (refusal.message, refusal.code, refusal.status) == ("No.", "not_allowed", 418)
    assert (refusal.retry_after, refusal.limit) == (2, "org:requests/min")
    reply = Reply(status=503)
    error = UpstreamError("Down.", reply=reply)
    assert (error.message, error.code) == ("Down.", "upstream_error")
    assert error.reply is reply
    assert Request(b'{"a":1}').body == b'{"a":1}'
    sink = Sink()
    assert Tap(sink).inner is sink
    assert ScriptedModel("Hello").calls == 0


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        ("(a, b=..., *, c=...)", True),
        ("(a=..., b=..., c=..., d=..., *, e=...)", True),
        ("(a, *, c=...)", False),
        ("(a, renamed=..., *, c=...)", False),
        ("(a, b, *, c=...)", False),
        ("(a, *, b=..., c=...)", False),
        ("(a, /, b=..., *, c=...)", False),
        ("(a, new=..., b=..., *, c=...)", False),
        ("(a, b=..., *, c=..., required)", False),
    ],
)
def test_only_additions_count_as_compatible(now, fits):
    before = parse_parameters("(a, b=..., *, c=...)")
    assert (breaks(before, parse_parameters(now)) == []) is fits
