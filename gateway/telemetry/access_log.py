"""Writes each request's record as a line of JSON.

A thread does the writing, so a full pipe costs lines, which are counted, and never stalls a call.
"""

import select
import sys
import threading
from collections import deque
from typing import BinaryIO

import msgspec

from gateway.telemetry.record import RequestRecord

MAX_UNWRITTEN = 50_000
_WRITE_EVERY_SECONDS = 0.1
_CLOSING_SECONDS = 2


class AccessLog:
    """Use it in a `with` block, which writes what is left as it ends."""

    def __init__(self, output: BinaryIO, shared: bool = False) -> None:
        """Set `shared` if other processes write there too: a pipe keeps only short writes whole."""
        self._output = output
        self._longest_write = select.PIPE_BUF if shared else sys.maxsize
        self._unwritten: deque[RequestRecord] = deque()
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, name="access-log", daemon=True)
        self.dropped = 0

    def __enter__(self) -> None:
        self._writer.start()

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._writer.join(timeout=_CLOSING_SECONDS)

    def add(self, record: RequestRecord) -> None:
        if record.parent:  # its request's line counts it, and a line of its own would double the sums
            return
        if len(self._unwritten) >= MAX_UNWRITTEN:
            self.dropped += 1
        else:
            self._unwritten.append(record)

    def _write_until_closed(self) -> None:
        encoder = msgspec.json.Encoder()
        closing = False
        while not closing:
            closing = self._closing.wait(_WRITE_EVERY_SECONDS)
            records = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            try:
                self._write(encoder.encode_lines(records))
            except (OSError, ValueError, TypeError):
                # A closed pipe or a full disk is no reason to stop serving.
                self.dropped += len(records)

    def _write(self, data: bytes) -> None:
        """Each write ends at the end of a line, and has as many lines as fit."""
        start = 0
        while start < len(data):
            last_break = data.rfind(b"\n", start, min(start + self._longest_write, len(data)))
            if last_break < 0:
                last_break = data.index(b"\n", start)
            written = self._output.write(memoryview(data)[start : last_break + 1])
            start += written or 0
