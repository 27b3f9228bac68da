"""An HTTP endpoint as a tool: the arguments are POSTed as JSON, and the reply's body is the result.

An error says whether the call can have run, and never shows the URL, which may hold a key.
"""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import aiohttp
import msgspec

from middleware import ToolCall, UpstreamError
from middleware.tools import Unanswered

MAX_REPLY = 4 * 2**20
_MAX_ERROR_SHOWN = 1_000
_KEEPALIVE_SECONDS = 1.5
"""Shorter than servers keep an idle connection: a call that is lost in that race can't be repeated."""


class HttpTools:
    """Runs the HTTP tools of one config, over one client that is opened at the first call."""

    def __init__(self, scrub: Callable[[str], str]) -> None:
        """`scrub` redacts secrets from what an endpoint says in an error."""
        self._scrub = scrub
        self._client: aiohttp.ClientSession | None = None

    def runner(self, url: str, headers: Mapping[str, str]) -> Callable[[ToolCall], Awaitable[str]]:
        """Returns the function that runs the tool at `url`."""
        return partial(self._run, url, headers)

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()

    async def _run(self, url: str, configured_headers: Mapping[str, str], call: ToolCall) -> str:
        headers = {
            "content-type": "application/json",
            "idempotency-key": call.idempotency_key,
            **call.run.trace_headers,
            **configured_headers,
        }
        body = msgspec.json.encode(call.arguments)
        try:
            async with self._session().post(url, data=body, headers=headers, allow_redirects=False) as reply:
                text = await _read_text(reply)
        except aiohttp.ClientConnectorError:
            raise UpstreamError(f"Not run: the tool `{call.tool}` can't be reached.") from None
        except aiohttp.ClientError:  # its own message has the URL
            raise Unanswered(f"The tool `{call.tool}` broke off its answer.") from None
        if reply.status >= 300:
            raise self._error(call.tool, reply.status, text)
        return text

    def _error(self, tool: str, status: int, text: str) -> UpstreamError:
        shown = self._scrub(text)[:_MAX_ERROR_SHOWN]
        message = f"The tool `{tool}` answered HTTP {status}: {shown}"
        if status in (502, 504):  # these come from a proxy, which doesn't know what became of the call
            return Unanswered(message)
        return UpstreamError(message, retryable=status in (408, 429) or status >= 500)

    def _session(self) -> aiohttp.ClientSession:
        if self._client is None:
            # The tool's own layers bound its concurrency and its time, so the client bounds neither.
            self._client = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
            )
        return self._client


async def _read_text(reply: aiohttp.ClientResponse) -> str:
    """Returns the body as text, cut with a note if it is longer than `MAX_REPLY`."""
    body = bytearray()
    while len(body) <= MAX_REPLY:
        part = await reply.content.readany()
        if not part:
            break
        body += part
    kept = body[:MAX_REPLY]
    try:
        text = kept.decode(reply.charset or "utf-8", errors="replace")
    except (LookupError, ValueError):  # a charset that Python doesn't have
        text = kept.decode(errors="replace")
    if len(body) > MAX_REPLY:
        return f"{text}\n[Cut: the reply went on past {MAX_REPLY >> 20} MiB.]"
    return text
