"""Reads a model's family and version from its name, so that a new model can be priced as its forerunner."""

import re
from typing import NamedTuple

_VENDOR_PREFIX = re.compile(r"^(.*/)?([a-z-]+\.(?=[a-z]))*")
"""As in `anthropic/claude-opus-5.5` and `us.anthropic.claude-opus-5-5`."""
_RELEASE_SUFFIX = re.compile(r"-\d{4}-\d\d-\d\d|-v?\d+:\d+$|[@\[].*")
_VERSIONED = re.compile(r"([a-z]*)(\d{1,2})")
_MAX_WORDS = 8
_NOT_OF_THE_FAMILY = ("", "latest", "preview")


class Family(NamedTuple):
    """`claude-opus-5-5` has the words `claude` and `opus`, and the version 5.5."""

    words: tuple[str, ...]
    version: tuple[int, ...]


def plain_name(model: str) -> str:
    """Returns a model's name without what a cloud or a router puts around it."""
    return _RELEASE_SUFFIX.sub("", _VENDOR_PREFIX.sub("", model.lower()))


def family_of(model: str) -> Family:
    words = []
    version = []
    for part in re.split(r"[-._:]", plain_name(model)):
        versioned = _VERSIONED.fullmatch(part)
        if versioned:
            words.append(versioned[1])
            version.append(int(versioned[2]))
        elif not part.isdigit():  # a longer number is a date
            words.append(part)
    words = [word for word in words if word not in _NOT_OF_THE_FAMILY]
    return Family(tuple(words[:_MAX_WORDS]), tuple(version[:2]))
