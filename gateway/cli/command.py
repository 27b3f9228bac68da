"""A command as data: its name, its help, its arguments and the function that runs it.

To add a command, add an entry to `COMMANDS` in its group's module:

    def _status(arguments: argparse.Namespace) -> None:
        print(call_admin(arguments, "GET", "/admin/status")["version"])

    COMMANDS = (
        Command(name="status", help="show the gateway's version", arguments=(CONFIG, ADMIN_URL), run=_status),
    )

A new group is a new module, and a line in `parser.py`.

Every group is imported to build the parser, whichever command runs. So a group imports what is slow to load,
such as the runtime, inside the function that needs it.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class CommandError(Exception):
    """A command failed through no fault of its arguments or its config. `scallion` prints it and exits 1."""


class Argument:
    """A flag or a positional argument. It takes what argparse's `add_argument` takes."""

    def __init__(self, *names: str, **options: Any) -> None:
        self.names = names
        self.options = options

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(*self.names, **self.options)


class MutuallyExclusive:
    """Flags of which at most one may be given, or exactly one if `required`."""

    def __init__(self, *arguments: Argument, required: bool = False) -> None:
        self._arguments = arguments
        self._required = required

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        group = parser.add_mutually_exclusive_group(required=self._required)
        for argument in self._arguments:
            group.add_argument(*argument.names, **argument.options)


@dataclass(frozen=True, kw_only=True)
class Command:
    """One subcommand of `scallion`."""

    name: str
    help: str
    """A phrase in lower case, with no full stop. The command's own `--help` shows it as a sentence."""
    arguments: Sequence[Argument | MutuallyExclusive] = ()
    run: Callable[[argparse.Namespace], None]
    """Raises `ConfigError` for a bad config or bad arguments, and `CommandError` for other failures."""


CONFIG = Argument(
    "-c", "--config", type=Path, default=Path("scallion.yaml"), metavar="FILE", help="default: %(default)s"
)
