"""Calls functions in another Python process, where they can't hold this one's interpreter lock.

Calls and their outcomes cross a pair of pipes as pickles. Large bytes go through without a copy, and the
lock is free meanwhile. The child ends when its input closes, so it never outlasts its parent's last call.
`ProcessPoolExecutor` would import the user's main module again, copy each body twice with the lock held, and
be unable to end one call.
"""

import copyreg
import gc
import os
import pickle
import signal
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

_NICENESS = 10
"""On a core that it shares with its parent, the parent goes first."""
_GC_THRESHOLD = 100_000
_PYTHON_ARGUMENTS = ("-P", "-c", "from middleware.child_process import serve; serve()")


class ChildEnded(Exception):
    """The child could not be started, or ended before it had answered."""


class ChildProcess:
    """A process that the first `call` starts. It takes one call at a time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._usable = True

    @property
    def usable(self) -> bool:
        """Whether it can take another call."""
        return self._usable and (self._process is None or self._process.poll() is None)

    def call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Block until `function(*arguments)` has run in the child, and return or raise what it did."""
        try:
            result, error = self._exchange(function, arguments)
        except BaseException as failure:
            self._usable = False  # half a message may be left in a pipe
            if self._process is not None:
                _reap(self._process)
            if isinstance(failure, OSError | EOFError | pickle.UnpicklingError):
                raise ChildEnded(repr(failure)) from None
            raise
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # or it would keep this frame, and the arguments, until the next collection

    def kill(self) -> None:
        """End the process, and with it any call that another thread is making."""
        self._usable = False
        if self._process is not None:
            self._process.kill()

    def _exchange(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if self._process is None:
            self._process = _start()
            weakref.finalize(self, _reap, self._process)
        if not self._usable:  # it was killed as it started
            raise EOFError
        requests = self._process.stdin
        outcomes = self._process.stdout
        assert requests is not None and outcomes is not None
        pickle.dump((function, arguments), requests, pickle.HIGHEST_PROTOCOL)
        requests.flush()
        return _OutcomeReader(outcomes, arguments).load()


def _start() -> subprocess.Popen[bytes]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(
        [sys.executable, *_PYTHON_ARGUMENTS],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        # A terminal's Ctrl-C is for the parent. In a session of its own, Linux would ignore its niceness.
        process_group=0,
    )


def _reap(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()


class _OutcomeWriter(pickle.Pickler):
    """Names an argument's bytes by their position, so that a body doesn't come back as a copy."""

    def __init__(self, file: IO[bytes], arguments: Sequence[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._positions = {id(each): index for index, each in enumerate(arguments) if type(each) is bytes}

    def persistent_id(self, obj: Any) -> int | None:
        return self._positions.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        """An exception is rebuilt without its constructor, whose parameters need not be its `args`."""
        if isinstance(obj, Exception) and type(obj).__module__ != "builtins":
            return copyreg.__newobj__, (type(obj), *obj.args), vars(obj)  # type: ignore[attr-defined]
        return NotImplemented


class _OutcomeReader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], arguments: Sequence[Any]) -> None:
        super().__init__(file)
        self._arguments = arguments

    def persistent_load(self, pid: int) -> Any:
        return self._arguments[pid]


def serve() -> None:
    """The child's whole life: it answers calls until its input closes."""
    # A service manager may signal every process, while the parent still has calls to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.nice(_NICENESS)
    gc.set_threshold(_GC_THRESHOLD)
    outcomes = sys.stdout.buffer
    sys.stdout = sys.stderr
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            _answer(*pickle.load(sys.stdin.buffer), outcomes=outcomes)


def _answer(function: Callable[..., Any], arguments: Sequence[Any], *, outcomes: IO[bytes]) -> None:
    writer = _OutcomeWriter(outcomes, arguments)
    try:
        result = function(*arguments)
    except Exception as error:
        error.add_note("In a child process:\n" + "".join(traceback.format_tb(error.__traceback__)))
        writer.dump((None, error))
    else:
        writer.dump((result, None))
    outcomes.flush()
