"""A gateway process's two outputs: its own log on stderr, and the stream for the access log on stdout.

Every line of the process's own log is scrubbed of secrets, tracebacks included. Nothing that is written
through `sys.stdout` or `sys.stderr`, by any logger or by `print`, waits for a reader.
"""

import atexit
import io
import logging
import sys
from collections.abc import Sequence
from typing import BinaryIO, TextIO

from gateway.config.secrets import scrub
from gateway.telemetry.output import QueuedOutput
from middleware.guardrails import Secrets


class _ScrubbingFormatter(logging.Formatter):
    """Redacts the config's secrets, and anything else that looks like a credential.

    It works on the finished line, since an exception from a layer, a check or a tool can say anything.
    """

    def __init__(self, secrets: Sequence[str]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._secrets = secrets
        self._scanner = Secrets()

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        line = scrub(self._secrets, line)
        return self._scanner.redacted(line)


def queue_output() -> None:
    """Puts a bounded queue in front of stdout and of stderr, for the rest of the process's life."""
    sys.stdout = _queued(sys.stdout)
    sys.stderr = _queued(sys.stderr)


def _queued(stream: TextIO) -> TextIO:
    stream.flush()
    output = QueuedOutput(stream.fileno())
    queued = io.TextIOWrapper(output, stream.encoding, errors="backslashreplace", line_buffering=True)  # type: ignore[type-var]
    # These run in the other order.
    atexit.register(output.wait_until_written)
    atexit.register(queued.flush)
    return queued


def log_to_stderr(secrets: Sequence[str]) -> None:
    """Replaces the process's log handlers. `secrets` is not copied, so later additions are redacted too."""
    handler = logging.StreamHandler()
    handler.setFormatter(_ScrubbingFormatter(secrets))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("scallion").setLevel(logging.INFO)
    # The MCP SDK's tracebacks quote URLs and what servers sent.
    logging.getLogger("mcp").setLevel(logging.CRITICAL)


def unbuffered_stdout() -> BinaryIO:
    """Returns stdout without a buffer, whose lock a blocked writer would hold while the interpreter exits."""
    return open(sys.stdout.fileno(), "wb", buffering=0, closefd=False)
