"""A user's function as a check: `function(ctx, subject)` returns a `Verdict`, or None to allow."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from middleware.context import Context
from middleware.guardrails.verdict import Check, CheckFailed, Finding, Subject, Verdict, finding_of
from middleware.layer import name_of
from middleware.threads import TeamThreads

_MAX_THREADS = 256
_MAX_THREADS_PER_TEAM = 64
_MAX_CONCURRENT_SUBJECTS = 16
"""How many of one call's subjects an async function is given at a time."""


class Function(Check):
    """Calls a function for each subject. Raises `ValueError` if it can't take `(ctx, subject)`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if isinstance(function, type) or not callable(function):
            raise ValueError("a check is a function of (ctx, subject)")
        try:
            inspect.signature(function).bind("ctx", "subject")
        except TypeError as error:
            raise ValueError(f"a check is called with (ctx, subject), and for this one: {error}") from None
        self.name = name_of(function.func if isinstance(function, partial) else function)
        self._function = function
        self._is_async = _is_async(function)
        self._threads = TeamThreads(_MAX_THREADS, _MAX_THREADS_PER_TEAM)

    async def inspect(
        self, ctx: Context, subjects: Sequence[Subject], redact: bool, seconds: float
    ) -> list[Finding]:
        if self._is_async:
            verdicts = await self._call_concurrently(ctx, subjects)
        else:  # in a thread, or no timeout could end the wait for it
            verdicts = await self._threads.run(ctx.team, partial(self._call_in_order, ctx, subjects))
        findings = []
        for index, verdict in enumerate(verdicts):
            if verdict is None:
                continue
            if not isinstance(verdict, Verdict):
                raise CheckFailed(f"it returned {type(verdict).__name__}, and not a Verdict or None")
            finding = finding_of(verdict, index, subjects[index], redact)
            if finding is not None:
                findings.append(finding)
        return findings

    def _call_in_order(self, ctx: Context, subjects: Sequence[Subject]) -> list[Any]:
        return [self._function(ctx, subject) for subject in subjects]

    async def _call_concurrently(self, ctx: Context, subjects: Sequence[Subject]) -> list[Any]:
        """What the function returns for each subject. At the first error, the other calls are cancelled."""
        verdicts: list[Any] = [None] * len(subjects)
        remaining = enumerate(subjects)  # the workers share it, so each subject is taken once

        async def work() -> None:
            for index, subject in remaining:
                verdicts[index] = await self._function(ctx, subject)

        worker_count = min(len(subjects), _MAX_CONCURRENT_SUBJECTS)
        workers = [asyncio.ensure_future(work()) for _ in range(worker_count)]
        # A task group would wait for the cancelled workers, and so let a function outlast its timeout.
        try:
            await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for worker in workers:
                worker.cancel()
        # Every error is retrieved before one is raised, or asyncio would log the others.
        errors = [_error_of(worker) for worker in workers if worker.done()]
        for error in errors:
            if error is not None:
                raise error
        return verdicts


def _is_async(function: Callable[..., Any]) -> bool:
    """Whether it is an async function, or an object with an async `__call__`."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _error_of(worker: asyncio.Future[None]) -> BaseException | None:
    if worker.cancelled():
        return CheckFailed("it was cancelled")
    return worker.exception()
