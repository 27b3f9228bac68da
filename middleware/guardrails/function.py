"""A user's function as a check: `function(ctx, subject)` returns a `Verdict`, or None to allow."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from middleware.context import Context
from middleware.guardrails.verdict import Check, CheckFailed, Finding, Subject, Verdict, finding_of
from middleware.layer import name_of
from middleware.threads import Threads

_MAX_THREADS = 64
_MAX_AT_ONCE = 16
"""Of one call's subjects."""


class Function(Check):
    def __init__(self, function: Callable[..., Any]) -> None:
        if isinstance(function, type) or not callable(function):
            raise ValueError("a check is a function of (ctx, subject)")
        try:
            inspect.signature(function).bind("ctx", "subject")
        except TypeError as error:
            raise ValueError(f"a check is called with (ctx, subject), and for this one: {error}") from None
        self.name = name_of(function.func if isinstance(function, partial) else function)
        self._function = function
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._threads = Threads(_MAX_THREADS)

    async def inspect(
        self, ctx: Context, subjects: Sequence[Subject], redact: bool, seconds: float
    ) -> list[Finding]:
        if self._is_async:
            verdicts = await self._together(ctx, subjects)
        else:  # in a thread, or no timeout could end the wait for it
            verdicts = await self._threads.run(lambda: [self._function(ctx, each) for each in subjects])
        findings = []
        for place, verdict in enumerate(verdicts):
            if not isinstance(verdict, Verdict | None):
                raise CheckFailed(f"it returned {type(verdict).__name__}, and not a Verdict or None")
            if verdict and (finding := finding_of(verdict, place, subjects[place], redact)):
                findings.append(finding)
        return findings

    async def _together(self, ctx: Context, subjects: Sequence[Subject]) -> list[Any]:
        verdicts: list[Any] = [None] * len(subjects)
        waiting = enumerate(subjects)

        async def lane() -> None:
            for place, subject in waiting:
                verdicts[place] = await self._function(ctx, subject)

        lanes = [asyncio.ensure_future(lane()) for _ in range(min(len(subjects), _MAX_AT_ONCE))]
        try:
            await asyncio.wait(lanes, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            ended = [each for each in lanes if not each.cancel()]
        for error in [
            CheckFailed("it was cancelled") if each.cancelled() else each.exception() for each in ended
        ]:
            if error is not None:
                raise error
        return verdicts
