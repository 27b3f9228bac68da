"""What is wrong with a config, and where. A fault never quotes a value: any of them may be a secret."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

ConfigPath = tuple[str | int, ...]
Position = tuple[int, int]
"""Line and column, from 1."""

_PLAIN_NAME = re.compile(r"[\w .:*/@\[\]-]{0,64}")
_KEY_LIKE = re.compile(r"(?i)\bsk[-_]|(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}|^(api_?key|secret|key|sha256)[: ].")


class ConfigError(Exception):
    """Its text is one line for each fault."""


class ConfigErrors:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.positions: dict[ConfigPath, Position] = {}
        self.expanded: set[str] = set()
        """Values that came from the environment."""
        self.warnings: list[str] = []
        self._errors: dict[str, Position] = {}
        self._faulty: set[ConfigPath] = set()
        self._explained: set[ConfigPath] = set()

    def add(self, place: ConfigPath, cause: str, position: Position | None = None) -> None:
        if place not in self._explained:
            position = position or self._position_of(place)
            self._errors[self._line(place, position, cause)] = position
            self._faulty.update(place[:length] for length in range(1, len(place) + 1))

    @contextmanager
    def caught(self, place: ConfigPath) -> Iterator[None]:
        """For making something of a user's own code or files, which can raise anything."""
        try:
            yield
        except (Exception, SystemExit) as error:
            cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
            self.add(
                place, f"can't be used: {self.without_values(getattr(error, 'strerror', None) or cause)}"
            )

    def has_any(self, place: ConfigPath) -> bool:
        return place in self._faulty

    def ignore_consequences(self) -> None:
        """From now on, say no more about a place that has a fault within it."""
        self._explained = set(self._faulty)

    def warn(self, place: ConfigPath, cause: str) -> None:
        self.warnings.append(self._line(place, self._position_of(place), cause))

    def raise_any(self) -> None:
        if self._errors:
            raise ConfigError("\n".join(sorted(self._errors, key=self._errors.__getitem__)))

    def shown(self, name: str) -> str:
        """A name for a message, unless it may be a secret in the wrong place."""
        if name in self.expanded or not _PLAIN_NAME.fullmatch(name) or _KEY_LIKE.search(name):
            return "(not shown)"
        return name

    def without_values(self, text: str) -> str:
        """For a message that is not ours, on one line."""
        for value in self.expanded:
            if len(value) >= 4:
                text = text.replace(value, "(not shown)")
        return " ".join(text.split())

    def _position_of(self, place: ConfigPath) -> Position:
        while place and place not in self.positions:
            place = place[:-1]
        return self.positions.get(place, (1, 1))

    def _line(self, place: ConfigPath, position: Position, cause: str) -> str:
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{self.shown(step)}" for step in place)
        return f"{self._path}:{position[0]}:{position[1]}: {path[1:] + ': ' if path else ''}{cause}"


def suggest(name: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    if close := get_close_matches(name.lower()[:100], choices, n=1):
        return f"; did you mean `{close[0]}`?"
    return f"; expected one of: {', '.join(choices[:20])}" if choices else ""
