"""`Losses`: told of each thing in a request that its reader or its writer can't carry.

Readers and writers only report. What a loss means is for their user to say: a translation names it or
refuses the call, and `agent/NAME` ignores most.
"""

from collections.abc import Container
from typing import Any

from gateway.dialects.common.json_values import Json


class Losses:
    """Ignores every loss. A subclass overrides what it cares about."""

    def drop(self, name: str) -> None:
        """Reports something that is left out, and whose loss doesn't change what the request means."""

    def refuse(self, name: Any, what: str = "") -> None:
        """Reports something whose loss would change the meaning. It is left out if this returns.

        `what` leads up to the name in an error, as in "a tool of the type ".
        """

    def refuse_content(self, name: Any, what: str) -> None:
        """As `refuse`, for a part of a message's content."""
        self.refuse(name, what)

    def drop_others(self, item: Json, known: Container[str], prefix: str = "") -> None:
        """Drops each field of `item` that is not `known`, unless it is null, false or empty."""
        for name, value in item.items():
            if name not in known and _is_set(value):
                self.drop(prefix + name)


def _is_set(value: Any) -> bool:
    return bool(value) or (value == 0 and value is not False)
