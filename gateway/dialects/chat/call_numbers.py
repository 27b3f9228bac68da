"""Tells a chat stream's tool calls apart, for the reply reader and the text locator alike."""

from typing import Any


class CallNumbers:
    """Numbers the calls of one stream from 0.

    A fragment of a call says which call it belongs to by `index`. But some servers number every call 0,
    or none, so a fragment with a new id and a name begins a new call whatever its index.
    """

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        """The number of the latest call at each index."""
        self._ids: list[Any] = []
        """The id of each call, by its number."""

    def number_of(self, index: Any, call_id: Any, name: Any) -> int:
        """Returns the number of the call that a fragment belongs to. Give it each fragment in order."""
        number = self._numbers.get(index)
        if number is not None:
            if not self._ids[number]:
                self._ids[number] = call_id
            if not (call_id and name and call_id != self._ids[number]):
                return number
        number = len(self._ids)
        self._numbers[index] = number
        self._ids.append(call_id)
        return number
