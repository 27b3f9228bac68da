"""Name patterns, in which only `*` is special: model names can hold brackets and dots."""

from collections.abc import Iterable


def matches(pattern: str, name: str) -> bool:
    if "*" not in pattern:
        return pattern == name
    # Not a regular expression, which could backtrack on a name that a caller chose.
    first, *middle, last = pattern.split("*")
    if len(name) < len(first) + len(last) or not name.startswith(first) or not name.endswith(last):
        return False
    position, end = len(first), len(name) - len(last)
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
    (head, *_, tail), (other_head, *_, other_tail) = one.split("*"), other.split("*")
    heads_agree = head.startswith(other_head) or other_head.startswith(head)
    return heads_agree and (tail.endswith(other_tail) or other_tail.endswith(tail))
