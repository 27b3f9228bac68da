"""Checks that a model's name or pattern, wherever the config has one, refers to an entry of `models`."""

from collections.abc import Collection, Sequence

from gateway.config.errors import ConfigErrors, ConfigPath, suggest
from middleware.patterns import matches, overlap

EMPTY_MODEL_LIST = "is empty; leave it out to cover every model"


def is_served(model: str, entries: Collection[str]) -> bool:
    """Whether one of the entries of `models`, which may be patterns, matches this model."""
    return any(matches(entry, model) for entry in entries)


def check_model_name(model: str, path: ConfigPath, entries: Collection[str], errors: ConfigErrors) -> None:
    """Checks the name of one model that the gateway itself will call. It can't be a pattern."""
    if "*" in model or not is_served(model, entries):
        errors.add(path, f"`{errors.shown(model)}` is no model of `models`{suggest(model, entries)}")


def check_model_patterns(
    patterns: Sequence[str] | None, path: ConfigPath, entries: Collection[str], errors: ConfigErrors
) -> None:
    """Checks that each pattern in a list could match some model."""
    for index, pattern in enumerate(patterns or ()):
        if pattern in entries or any(overlap(pattern, entry) for entry in entries):
            continue
        cause = f"`{errors.shown(pattern)}` matches no entry of `models`"
        errors.add((*path, index), cause + suggest(pattern, entries))


def check_model_filter(
    patterns: Sequence[str] | None, path: ConfigPath, entries: Collection[str], errors: ConfigErrors
) -> None:
    """Checks the `models` that narrow a rule or a layer. An empty list would switch it off unnoticed."""
    if patterns == []:
        errors.add(path, EMPTY_MODEL_LIST)
    check_model_patterns(patterns, path, entries, errors)
