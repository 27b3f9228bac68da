"""Collects what is wrong with a config, and where.

A message never quotes a value, since any value may be a secret. It quotes a name only through `shown`.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

ConfigPath = tuple[str | int, ...]
"""The keys and list indexes that lead to a value, such as `("teams", "search", "limits", 0)`."""

_HIDDEN = "(not shown)"
_PLAIN_NAME = re.compile(r"[\w .:*/@\[\]-]{0,64}")
_LOOKS_LIKE_A_SECRET = re.compile(
    r"\bsk[-_]"  # the usual prefix of an API key
    r"|(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}"  # a long run of both letters and digits
    r"|^(api_?key|secret|key|sha256)[: ].",  # a key that ran together with its value
    re.IGNORECASE,
)
_MIN_HIDDEN_LENGTH = 4
"""Replacing a shorter value would mangle the words around it."""
_MAX_COMPARED_LENGTH = 100
_MAX_LISTED_CHOICES = 20


class Position(NamedTuple):
    """A place in the file. Both numbers count from 1."""

    line: int
    column: int


START_OF_FILE = Position(1, 1)


class ConfigError(Exception):
    """The config can't be used. Each line of the message is one error: `FILE:LINE:COLUMN: path: cause`."""


class ConfigErrors:
    """The errors and warnings of one config, gathered so that the user sees all of them at once."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._positions: dict[ConfigPath, Position] = {}
        self._values_from_environment: set[str] = set()
        self._errors: dict[str, Position] = {}
        self._paths_with_errors: set[ConfigPath] = set()
        self._silenced_paths: set[ConfigPath] = set()
        self.warnings: list[str] = []

    def note_position(self, path: ConfigPath, position: Position) -> None:
        """Records where the value at `path` is written."""
        self._positions[path] = position

    def note_value_from_environment(self, value: str) -> None:
        """Records a value that a variable went into, so that no message shows it."""
        self._values_from_environment.add(value)

    def is_written(self, path: ConfigPath) -> bool:
        """Whether the file has this path, as opposed to leaving it to a default."""
        return path in self._positions

    def item_path(self, list_path: ConfigPath, index: int) -> ConfigPath:
        """The path of a list's item. A lone item that is written without a list has the list's own path."""
        path = (*list_path, index)
        return path if self.is_written(path) else list_path

    def add(self, path: ConfigPath, cause: str, position: Position | None = None) -> None:
        """Records an error. Its position is that of `path`, unless one is given."""
        if path in self._silenced_paths:
            return
        if position is None:
            position = self._position_of(path)
        self._errors[self._format(path, position, cause)] = position
        for length in range(1, len(path) + 1):
            self._paths_with_errors.add(path[:length])

    def warn(self, path: ConfigPath, cause: str) -> None:
        """Records something that is probably a mistake, but doesn't stop the config from being used."""
        warning = self._format(path, self._position_of(path), cause)
        if warning not in self.warnings:
            self.warnings.append(warning)

    @contextmanager
    def caught(self, path: ConfigPath) -> Iterator[None]:
        """Records whatever the block raises as an error. It is for using the user's own code or files."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self.add(path, f"can't be used: {self.without_values(_describe(error))}")

    def has_any(self, path: ConfigPath) -> bool:
        """Whether there is an error at `path`, or anywhere within it."""
        return path in self._paths_with_errors

    def ignore_consequences(self) -> None:
        """Drops later errors at any path that has an error within it now: they would follow from that one."""
        self._silenced_paths = set(self._paths_with_errors)

    def raise_any(self) -> None:
        """Raises `ConfigError` with the errors so far, in the file's order, if there are any."""
        if self._errors:
            lines = sorted(self._errors, key=lambda line: self._errors[line])
            raise ConfigError("\n".join(lines))

    def shown(self, name: str) -> str:
        """The name as a message may quote it. It is hidden if it may be a secret in the wrong place."""
        if name in self._values_from_environment:
            return _HIDDEN
        if not _PLAIN_NAME.fullmatch(name) or _LOOKS_LIKE_A_SECRET.search(name):
            return _HIDDEN
        return name

    def without_values(self, text: str) -> str:
        """Someone else's message, on one line and without the values that came from the environment."""
        for value in self._values_from_environment:
            if len(value) >= _MIN_HIDDEN_LENGTH:
                text = text.replace(value, _HIDDEN)
        return " ".join(text.split())

    def _position_of(self, path: ConfigPath) -> Position:
        """The position of `path`, or else of the nearest section around it that the file has."""
        while path and path not in self._positions:
            path = path[:-1]
        return self._positions.get(path, START_OF_FILE)

    def _format(self, path: ConfigPath, position: Position, cause: str) -> str:
        location = f"{self._file}:{position.line}:{position.column}"
        if not path:
            return f"{location}: {cause}"
        dotted = ""
        for step in path:
            if isinstance(step, int):
                dotted += f"[{step}]"
            else:
                dotted += f".{self.shown(step)}"
        return f"{location}: {dotted.removeprefix('.')}: {cause}"


def suggest(name: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest choice, or else a list of the choices."""
    choices = list(choices)
    if not choices:
        return ""
    closest = get_close_matches(name.lower()[:_MAX_COMPARED_LENGTH], choices, n=1)
    if closest:
        return f"; did you mean `{closest[0]}`?"
    return f"; expected one of: {', '.join(choices[:_MAX_LISTED_CHOICES])}"


def any_of(names: Iterable[str]) -> str:
    """Names as a message offers them: "`a` or `b`"."""
    return " or ".join(f"`{name}`" for name in names)


def _describe(error: BaseException) -> str:
    # An operating system's error is given without its file's name, which is a value of the config.
    system_message: str | None = getattr(error, "strerror", None)
    if system_message:
        return system_message
    if type(error) is ValueError:
        return str(error)
    return f"{type(error).__name__}: {error}"
