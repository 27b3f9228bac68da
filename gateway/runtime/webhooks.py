"""The two webhooks: one that is asked for a verdict, and one that is told of each new approval."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import aiohttp
import msgspec
import tenacity

from gateway.routes.admin.oversight import view_of
from middleware import Context
from middleware.clock import Clock
from middleware.governance.approvals import Approval
from middleware.governance.audit import about
from middleware.guardrails import Subject, Verdict
from middleware.guardrails.verdict import Check, CheckFailed, Finding, finding_of
from middleware.messages import plain

MAX_ANSWER = 64 * 2**20
MAX_UNANNOUNCED = 1_000
_ANNOUNCING_SECONDS = 10
_ANNOUNCING_ATTEMPTS = 6
_CLOSING_SECONDS = 2

log = logging.getLogger("scallion.guardrails")


class Poster:
    def __init__(self) -> None:
        self._client: aiohttp.ClientSession | None = None

    async def post(self, url: str, headers: Mapping[str, str], value: Any) -> bytes:
        """Raises `CheckFailed`, whose message lacks the URL: that may hold a key."""
        self._client = self._client or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1.5),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )
        headers, body = {"content-type": "application/json", **headers}, bytearray()
        try:
            async with self._client.post(
                url, data=msgspec.json.encode(value), headers=headers, allow_redirects=False
            ) as response:
                if response.status >= 300:
                    raise CheckFailed(f"its webhook answered HTTP {response.status}")
                while part := await response.content.readany():
                    body += part
                    if len(body) > MAX_ANSWER:
                        raise CheckFailed(f"its webhook's answer is longer than {MAX_ANSWER >> 20} MiB")
        except aiohttp.ClientConnectorError:
            raise CheckFailed("its webhook can't be reached") from None
        except aiohttp.ClientError:
            raise CheckFailed("its webhook broke off its answer") from None
        return bytes(body)

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()


class _Answer(msgspec.Struct):
    action: Literal["allow", "block", "rewrite", "require_approval"]
    reason: str | None = None
    texts: list[str | dict[str, Any] | None] | None = None


class WebhookCheck(Check):
    name = "webhook"

    def __init__(self, poster: Poster, url: str, headers: Mapping[str, str]) -> None:
        self._poster, self._url, self._headers = poster, url, headers

    async def inspect(
        self, ctx: Context, subjects: Sequence[Subject], redact: bool, seconds: float
    ) -> list[Finding]:
        shown = [
            {"text": plain(each.text), "role": each.role, "kind": each.kind, "tool": plain(each.tool)}
            for each in subjects
        ]
        question = about(ctx) | {"point": subjects[0].point, "model": ctx.model, "subjects": shown}
        try:
            answer = msgspec.json.decode(
                await self._poster.post(self._url, self._headers, question), type=_Answer
            )
        except (ValueError, RecursionError):
            raise CheckFailed("its webhook's answer is not JSON with a known `action`") from None
        if answer.action != "rewrite":
            # It doesn't say which text it means, so none can be picked out to redact.
            verdicts, redact = [Verdict(answer.action, answer.reason or "")] * len(subjects), False
        elif answer.texts is not None and len(answer.texts) == len(subjects):
            verdicts = [Verdict.allow() if new is None else Verdict.rewrite(new) for new in answer.texts]
        else:
            raise CheckFailed("its webhook's rewrite lacks `texts`, one for each subject")
        found = (
            finding_of(verdict, place, subjects[place], redact) for place, verdict in enumerate(verdicts)
        )
        return [finding for finding in found if finding is not None]


class Announcer:
    """No turn waits for it. An approval that it fails to announce is still listed."""

    def __init__(self, poster: Poster, url: str, headers: Mapping[str, str], clock: Clock) -> None:
        self._poster, self._url, self._headers = poster, url, headers
        self._tasks: set[asyncio.Task[None]] = set()
        self._retrying = tenacity.AsyncRetrying(
            sleep=lambda seconds: clock.sleep(seconds),
            stop=tenacity.stop_after_attempt(_ANNOUNCING_ATTEMPTS),
            wait=tenacity.wait_exponential(),
            retry=tenacity.retry_if_exception_type((CheckFailed, TimeoutError)),
            reraise=True,
        )

    def announce(self, approval: Approval) -> None:
        if len(self._tasks) >= MAX_UNANNOUNCED:
            log.error("%s is not announced: too many others are still waiting to be", approval.id)
            return
        self._tasks.add(task := asyncio.create_task(self._tell(approval)))
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        if tasks := list(self._tasks):
            await asyncio.wait(tasks, timeout=_CLOSING_SECONDS)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _tell(self, approval: Approval) -> None:
        headers = {"idempotency-key": approval.id, **self._headers}
        try:
            async for attempt in self._retrying.copy():
                with attempt:
                    async with asyncio.timeout(_ANNOUNCING_SECONDS):
                        await self._poster.post(
                            self._url, headers, {"event": "approval.requested", **view_of(approval)}
                        )
        except (CheckFailed, TimeoutError) as error:
            log.error("%s is not announced: %s", approval.id, str(error) or "its webhook timed out")
