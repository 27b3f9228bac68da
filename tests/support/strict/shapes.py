"""Holds a JSON value to one of the SDKs' request types, which are generated from the providers' own specs."""

import collections.abc
import functools
import types
import typing

import typing_extensions


class Refused(Exception):
    """What a provider would answer with a 400."""


def require(condition, message):
    if not condition:
        raise Refused(message)


def check_shape(value, hint, *, optional=frozenset()):
    """`optional` has the fields that the SDK calls required, and the provider does without.

    If `id` is among them, any object may have one: Codex gives one to every item.
    """
    fault = _fault(value, hint, (), optional)
    if fault:
        raise Refused(f"{'.'.join(map(str, fault[0]))}: {fault[1]}")


def objects_in(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from objects_in(each)


@functools.cache
def _fields(hint):
    hints = typing_extensions.get_type_hints(hint, include_extras=True)
    required = {name for name, each in hints.items() if "Required[" in str(each)[:40]}
    return typing_extensions.get_type_hints(hint), required


def _fault(value, hint, path, optional):
    """Where the value first departs from the type, and how."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _union_fault(value, arguments, path, optional)
    if origin in (typing.Literal, typing_extensions.Literal):
        return None if value in arguments else (path, f"Input should be one of {list(arguments)}")
    if typing_extensions.is_typeddict(hint):
        return _object_fault(value, hint, path, optional)
    if origin in (dict, collections.abc.Mapping):
        return None if isinstance(value, dict) else (path, "Input should be an object")
    if origin is not None and arguments:
        if not isinstance(value, list):
            return path, "Input should be a valid list"
        faults = (_fault(each, arguments[0], (*path, n), optional) for n, each in enumerate(value))
        return next(filter(None, faults), None)
    if hint in (object, typing.Any) or type(value) is hint or (hint is float and type(value) is int):
        return None
    return path, f"Input should be a valid {getattr(hint, '__name__', hint)}"


def _object_fault(value, hint, path, optional):
    if not isinstance(value, dict):
        return path, "Input should be an object"
    fields, required = _fields(hint)
    for name, each in value.items():
        if name in optional and (each is None or (name == "id" and name not in fields)):
            continue
        if name not in fields:
            return (*path, name), "Extra inputs are not permitted"
        if fault := _fault(each, fields[name], (*path, name), optional):
            return fault
    missing = sorted(required - value.keys() - optional)
    return ((*path, missing[0]), "Field required") if missing else None


def _union_fault(value, choices, path, optional):
    if isinstance(value, dict):
        choices = [each for each in choices if _has_tag(value, each)]
    faults = []
    for choice in choices:
        fault = _fault(value, choice, path, optional)
        if fault is None:
            return None
        faults.append(fault)
    deepest = max(faults, key=lambda fault: len(fault[0]), default=None)
    if isinstance(value, dict) and (deepest is None or deepest[0] == path):
        tag = value.get("type", value.get("role"))
        return path, f"Input tag {tag!r} does not match any of the expected tags"
    return deepest


def _has_tag(value, hint):
    if not typing_extensions.is_typeddict(hint):
        return True
    fields, _ = _fields(hint)
    tags = [name for name in ("type", "role") if name in value]
    return all(name in fields and not _fault(value[name], fields[name], (), ()) for name in tags)
