"""The three ways to check a streamed reply."""

from collections.abc import Callable, Sequence
from typing import Any

from middleware.clock import Timer
from middleware.context import ModelCall
from middleware.guardrails.held_stream import HeldStream, Run
from middleware.guardrails.review import Reviewer, Ruling
from middleware.guardrails.scanner import Scanner
from middleware.guardrails.text_locator import TextLocator
from middleware.guardrails.verdict import CheckFailed, Subject
from middleware.reply import Reply
from middleware.sink import Tap

KEEP_ALIVE_SECONDS = 15
"""Text can be held for longer than clients and proxies let a stream be silent."""
_UNREADABLE = (ValueError, RecursionError, CheckFailed)


class StreamGuard(Tap):
    """Its `finish` is awaited after the inside has returned, and `stop` is called however that ended."""

    def __init__(
        self,
        ctx: ModelCall,
        text_locator: TextLocator,
        reviewer: Reviewer,
        point: str,
        covers: Callable[[Subject], bool],
    ) -> None:
        super().__init__(ctx.sink)
        self._ctx, self._reviewer, self._point, self._covers = ctx, reviewer, point, covers
        self._held = HeldStream(text_locator)
        self._whole: list[Run] = []
        self._head: Reply | None = None
        self._ended = False
        self._filler = text_locator.filler if ctx.turn is None else None
        self._timer: Timer | None = None
        self.clean = True
        """Whether the reply is as it came, and fit for a cache."""

    @property
    def used(self) -> bool:
        return self._started

    async def finish(self, on_hold: Callable[[Ruling, Sequence[Subject]], None]) -> None:
        pass

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _keep_alive_later(self) -> None:
        if self._filler is not None:
            self._timer = self._reviewer.clock.call_later(KEEP_ALIVE_SECONDS, self._keep_alive)

    def _keep_alive(self) -> None:
        self._keep_alive_later()
        self._send([self._filler])

    def _send(self, events: Sequence[Any]) -> None:
        if events and (head := self._head) is not None:
            self._head = None
            self.inner.start(head)
        for event in events:
            self.inner.write(event)

    def _take(self, event: Any) -> tuple[list[Run], list[Run]]:
        try:
            return self._held.take(event)
        except _UNREADABLE as error:
            raise self._unreadable(error) from None

    def _ready(self) -> list[Any]:
        try:
            return list(self._held.ready())
        except _UNREADABLE as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> Exception:
        cause = str(error) if isinstance(error, CheckFailed) else "an event of the stream is not plain JSON"
        return self._reviewer.block(self._ctx, self._point, cause)

    def _distinct(self) -> tuple[list[Subject], list[tuple[Run, int]]]:
        """Responses says each text several times over. A run that is not covered has the place -1."""
        subjects: dict[tuple[str, str, str], tuple[int, Subject]] = {}
        places = []
        for run in (*self._whole, *self._held.close()):
            subject, place = run.subject(), -1
            if self._covers(subject) and (subject.text or subject.kind == "tool_call"):
                key = subject.text, subject.kind, subject.tool
                place, _ = subjects.setdefault(key, (len(subjects), subject))
            places.append((run, place))
        return [subject for _, subject in subjects.values()], places


class Buffer(StreamGuard):
    def start(self, head: Reply) -> None:
        self._started, self._head = True, head
        self._keep_alive_later()

    def write(self, event: Any) -> None:
        self._started = True
        self._whole += self._take(event)[1]

    def closing(self) -> None:
        pass

    def end(self) -> None:
        self._ended = True

    async def finish(self, on_hold: Callable[[Ruling, Sequence[Subject]], None]) -> None:
        subjects, places = self._distinct()
        ruling = await self._reviewer.review(self._ctx, self._point, subjects)
        self.clean = not ruling.edits
        if ruling.held:
            on_hold(ruling, subjects)
        for run, place in places:
            run.settle(ruling.edits.get(place, ()))
        events = self._ready()
        self.stop()
        for event in events[:-1]:
            self._send([event])
            if self.inner.blocked:
                await self.inner.drain()
        if self._head is not None:
            self.inner.start(self._head)
        self.inner.closing()
        for event in events[-1:]:
            self.inner.write(event)
        if self._ended:
            self.inner.end()


class Window(StreamGuard):
    """The last `size` characters of each text stay behind, with any word or match that reaches into them."""

    size: int

    def start(self, head: Reply) -> None:
        self._started, self._head = True, head
        self._keep_alive_later()

    def write(self, event: Any) -> None:
        self._started = True
        grown, whole = self._take(event)
        for run in grown:
            self._look(run, self.size)
        self._let_go(whole)

    def closing(self) -> None:
        self._let_go(self._held.close())
        self.stop()
        if (head := self._head) is not None:
            self._head = None
            self.inner.start(head)
        self.inner.closing()

    def end(self) -> None:
        self._let_go(self._held.close())
        self.inner.end()

    def _let_go(self, runs: Sequence[Run]) -> None:
        for run in runs:
            self._look(run, None)
        self._send(self._ready())

    def _look(self, run: Run, window: int | None) -> None:
        ctx, reviewer, point = self._ctx, self._reviewer, self._point
        assert isinstance(reviewer.check, Scanner)
        if not self._covers(Subject("", "assistant", run.kind)):
            run.settle(())
            return
        count: int | None
        try:
            findings, count = run.look(reviewer.check, window, reviewer.action == "redact", reviewer.seconds)
        except TimeoutError as error:
            findings, count = reviewer.failed(ctx, point, error), None
        if findings and not self.clean and findings[0].action == "rewrite":  # one record for a reply
            run.settle(findings[0].edits, count)
        elif findings:
            ruling, self.clean = reviewer.rule(ctx, point, findings), False
            if ruling.held:
                raise reviewer.block_for_want_of_a_pause(ctx, point, ruling, "`stream: window` can't pause")
            run.settle(ruling.edits[0], count)
        elif count != 0 or window is None:
            run.settle((), count)


class Observer(StreamGuard):
    _gave_up = False

    def write(self, event: Any) -> None:
        super().write(event)
        if not self._gave_up:
            try:
                self._whole += self._held.take(event)[1]
            except _UNREADABLE:
                self._gave_up = True

    async def finish(self, on_hold: Callable[[Ruling, Sequence[Subject]], None]) -> None:
        for finding in (await self._reviewer.inspect(self._ctx, self._point, self._distinct()[0]))[:1]:
            self.clean = self._ctx.reusable = False
            self._reviewer.note(self._ctx, self._point, "observed", finding.reason)
