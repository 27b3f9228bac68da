"""Name patterns, in which only `*` is special: model names can hold brackets and dots."""

from collections.abc import Iterable


def matches(pattern: str, name: str) -> bool:
    """Whether the whole name fits the pattern, where each `*` stands for any characters or none."""
    if "*" not in pattern:
        return pattern == name
    # This is not a regular expression, which could backtrack on a name that a caller chose.
    prefix, *middle, suffix = pattern.split("*")
    if len(name) < len(prefix) + len(suffix):
        return False
    if not name.startswith(prefix) or not name.endswith(suffix):
        return False
    position = len(prefix)
    end = len(name) - len(suffix)
    for part in middle:
        position = name.find(part, position, end)
        if position < 0:
            return False
        position += len(part)
    return True


def matches_any(patterns: Iterable[str], name: str) -> bool:
    return any(matches(pattern, name) for pattern in patterns)


def overlap(one: str, other: str) -> bool:
    """Whether some name matches both patterns."""
    if "*" not in one or "*" not in other:
        return matches(one, other) or matches(other, one)
    # Each pattern's `*` can take in the other's middle parts, so only the two ends can conflict.
    prefix, *_, suffix = one.split("*")
    other_prefix, *_, other_suffix = other.split("*")
    prefixes_agree = prefix.startswith(other_prefix) or other_prefix.startswith(prefix)
    suffixes_agree = suffix.endswith(other_suffix) or other_suffix.endswith(suffix)
    return prefixes_agree and suffixes_agree
