"""`Losses`: told of each thing in a request that its reader or its writer can't carry.

Readers and writers only report. What a loss means is for their user to say: a translation names it or
refuses the call, and `agent/NAME` ignores most.
"""

from collections.abc import Container
from typing import Any

from gateway.dialects.common.json_values import Json


class Losses:
    """Ignores every loss. A subclass overrides what it cares about."""

    place = ""
    """Where in the request its reader is, such as `tools[2]`. It stays there if the reader raises."""

    def drop(self, name: str) -> None:
        """Reports something that is left out, and whose loss doesn't change what the request means."""

    def drop_content(self, name: str) -> None:
        """Reports a part of a message that goes on only as text, or as a line that says it was left out."""
        self.drop(name)

    def refuse(self, name: Any, what: str = "", at: str = "") -> None:
        """Reports a request whose loss would change the meaning. It is left out if this returns.

        `what` leads up to the name in an error, as in "a tool of the type ". `at` is its field, in `place`.
        """

    def path_to(self, field: str) -> str:
        """Returns where in the request a field of the current `place` is."""
        return f"{self.place}.{field}" if self.place and field else self.place or field

    def drop_others(self, item: Json, known: Container[str], prefix: str = "") -> None:
        """Drops each field of `item` that is not `known`, unless it is null, false or empty."""
        for name, value in item.items():
            if name not in known and _is_set(value):
                self.drop(prefix + name)


def _is_set(value: Any) -> bool:
    return bool(value) or (value == 0 and value is not False)
