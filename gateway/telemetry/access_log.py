"""One JSON line for each request. It names who called and what it cost: never a key, a query or a prompt."""

import select
import sys
import threading
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from typing import BinaryIO

import msgspec

from gateway.proxy.call import ProxiedCall
from middleware.errors import DeadlineMissed, Failure, UpstreamError
from middleware.usage import NANO

MAX_UNWRITTEN = 50_000
_WRITE_EVERY_SECONDS = 0.1


class _Line(msgspec.Struct, gc=False, omit_defaults=True):
    time: datetime
    request_id: str
    route: str
    status: int
    outcome: str
    duration_ms: float
    team: str
    key: str
    session: str
    model: str
    provider: str
    dialect: str
    stream: bool
    attempts: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    usd: float
    estimated_usd: float
    shadow_refusals: tuple[str, ...] = ()
    cache: str = ""
    turn: str = ""
    tool: str = ""
    tool_outcome: str = ""
    waited_ms: float = 0
    code: str | None = None
    limit: str | None = None
    cause: str | None = None


class AccessLog:
    """A thread does the writing, so a full pipe costs lines, which are counted, and never stalls a call."""

    def __init__(self, output: BinaryIO, shared: bool = False) -> None:
        """`shared` if other processes write there too: a pipe keeps only short writes whole."""
        self._output = output
        self._longest_write = select.PIPE_BUF if shared else sys.maxsize
        self._unwritten: deque[_Line] = deque()
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_until_closed, name="access-log", daemon=True)
        self.dropped = 0

    def __enter__(self) -> None:
        self._writer.start()

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._writer.join(timeout=2)

    def add(
        self,
        call: ProxiedCall,
        route: str,
        status: int,
        outcome: str,
        nanoseconds: int,
        failure: Failure | None,
    ) -> None:
        if len(self._unwritten) >= MAX_UNWRITTEN:
            self.dropped += 1
            return
        usage = call.usage
        line = _Line(
            datetime.now(UTC),
            call.request_id,
            route,
            status,
            outcome,
            nanoseconds // 1000 / 1000,
            call.team,
            call.key,
            call.session,
            call.model,
            call.provider,
            call.dialect,
            call.stream,
            len(call.attempts),
            usage.input_tokens,
            usage.output_tokens,
            usage.cache_read_tokens,
            usage.cache_write_tokens,
            call.cost / NANO,
            call.estimated_cost / NANO,
            call.shadow_refusals,
            call.cache,
            call.turn_status,
        )
        if call.tool_outcome[0]:
            line.tool, line.tool_outcome = call.tool_outcome
        if call.waited_ns:
            line.waited_ms = call.waited_ns // 1000 / 1000
        if failure is not None:
            line.code, line.limit = failure.code, getattr(failure, "limit", None)
            # Only the gateway's own words: a provider's or a layer's may quote the prompt.
            if call.attempts and type(failure) in (UpstreamError, DeadlineMissed):
                line.cause = failure.message
        self._unwritten.append(line)

    def _write_until_closed(self) -> None:
        encoder, closing = msgspec.json.Encoder(), False
        while not closing:
            closing = self._closing.wait(_WRITE_EVERY_SECONDS)
            lines = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            # A closed pipe or a full disk is no reason to stop serving.
            with suppress(OSError, ValueError, TypeError):
                self._write(encoder.encode_lines(lines))
                lines.clear()
            self.dropped += len(lines)

    def _write(self, data: bytes) -> None:
        start = 0
        while start < len(data):
            last_break = data.rfind(b"\n", start, min(start + self._longest_write, len(data)))
            end = (last_break if last_break >= 0 else data.index(b"\n", start)) + 1
            start += self._output.write(memoryview(data)[start:end]) or 0
