"""The `scallion` command.

Each group of commands is a module that lists them in `COMMANDS`: see `command.py` for how to add one.
Only `main` turns an error into a message and an exit status.
"""

import sys
from collections.abc import Sequence

from gateway.cli.command import CommandError
from gateway.cli.parser import build_parser
from gateway.config import ConfigError
from gateway.http.sockets import ListenError
from middleware.store import StoreError

_EXIT_FAILED = 1
_EXIT_BAD_INPUT = 2
_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, such as `main(["check", "--config", "scallion.yaml"])`, and returns its exit status.

    `argv` defaults to the process's arguments. The status is 0 for success, 2 for an error in the config or
    the arguments, 130 after Ctrl-C, and 1 for any other failure. As with any use of argparse, `--help`,
    `--version` and arguments that can't be parsed raise `SystemExit`.
    """
    arguments = build_parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except ConfigError as error:
        print(error, file=sys.stderr)
        return _EXIT_BAD_INPUT
    except (CommandError, ListenError, StoreError) as error:
        print(f"scallion: {error}", file=sys.stderr)
        return _EXIT_FAILED
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would fail again as it flushes stdout at exit.
        sys.stdout = None
    return 0
