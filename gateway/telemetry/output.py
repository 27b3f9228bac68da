"""Writes to a pipe whose reader may have stopped, without ever making the writer wait.

A daemon thread does the writing, with no lock held, so it can't hold up the interpreter's exit either.
"""

import io
import os
import queue
import select
import sys
import threading
from collections.abc import Callable
from typing import Any

MAX_UNWRITTEN_BYTES = 4 * 2**20
_CLOSING_SECONDS = 1


class QueuedOutput(io.RawIOBase):
    """A file descriptor behind a bounded queue. What doesn't fit, or can't be written, is dropped."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._queue: queue.SimpleQueue[bytes | threading.Event] = queue.SimpleQueue()
        self._counting = threading.RLock()  # reentrant, since a finalizer or a signal's handler may log
        self._unwritten_bytes = 0
        self._reported = 0
        self.dropped = 0
        """In lines."""
        threading.Thread(target=self._write_forever, name="output", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        text = bytes(data)
        with self._counting:
            if self._unwritten_bytes + len(text) > MAX_UNWRITTEN_BYTES:
                self.dropped += text.count(b"\n")
            elif text:
                self._unwritten_bytes += len(text)
                self._queue.put(text)
        return len(text)

    def wait_until_written(self) -> None:
        """Gives up after a second."""
        written = threading.Event()
        self._queue.put(written)
        written.wait(_CLOSING_SECONDS)

    def _write_forever(self) -> None:
        while True:
            # Each write costs a wait for the interpreter's lock, so all that is queued goes together.
            items = [self._queue.get()]
            items += [self._queue.get() for _ in range(self._queue.qsize())]
            text = b"".join(item for item in items if isinstance(item, bytes))
            was_written = self._try_to_write(text)
            with self._counting:
                self._unwritten_bytes -= len(text)
                if not was_written:
                    self.dropped += text.count(b"\n")
            if was_written:
                self._report_drops()
            for item in items:
                if isinstance(item, threading.Event):
                    item.set()

    def _report_drops(self) -> None:
        dropped = self.dropped
        if dropped > self._reported:
            notice = f"scallion: {dropped - self._reported} lines were dropped, since nobody took them\n"
            if self._try_to_write(notice.encode()):
                self._reported = dropped

    def _try_to_write(self, text: bytes) -> bool:
        try:
            write_lines(self._write_some, text, longest=select.PIPE_BUF)
        except OSError:
            return False
        return True

    def _write_some(self, data: memoryview) -> int:
        try:
            return os.write(self._descriptor, data)
        except BlockingIOError:  # another process that has the pipe has made it non-blocking
            select.select([], [self._descriptor], [])
            return 0


def write_lines(write: Callable[[memoryview], int], text: bytes, *, longest: int) -> None:
    """Writes whole lines, as many at once as fit in `longest` bytes. A pipe keeps only short writes whole."""
    start = 0
    while start < len(text):
        last_break = text.rfind(b"\n", start, min(start + longest, len(text)))
        if last_break < 0:
            last_break = text.find(b"\n", start)
        stop = len(text) if last_break < 0 else last_break + 1
        start += write(memoryview(text)[start:stop])


def dropped_lines() -> int:
    """How many lines of this process's `sys.stdout` and `sys.stderr` were dropped."""
    outputs = [getattr(stream, "buffer", None) for stream in (sys.stdout, sys.stderr)]
    return sum(output.dropped for output in outputs if isinstance(output, QueuedOutput))
