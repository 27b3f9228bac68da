"""An HTTP endpoint as a tool: the arguments are POSTed as JSON, and the reply's body is the result."""

from collections.abc import Awaitable, Callable, Mapping

import aiohttp
import msgspec

from middleware import ToolCall, UpstreamError
from middleware.tools import Unanswered

MAX_REPLY = 4 * 2**20
_SHOWN_OF_AN_ERROR = 1_000


class HttpTools:
    def __init__(self, scrub: Callable[[str], str]) -> None:
        self._scrub = scrub
        self._client: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()

    def runner(self, url: str, headers: Mapping[str, str]) -> Callable[[ToolCall], Awaitable[str]]:
        async def run(call: ToolCall) -> str:
            own = {"content-type": "application/json", "idempotency-key": call.idempotency_key}
            sent = self._session().post(
                url,
                data=msgspec.json.encode(call.arguments),
                headers={**own, **call.run.trace_headers, **headers},
                allow_redirects=False,
            )
            try:
                async with sent as response:
                    text = await _text(response)
            except aiohttp.ClientConnectorError:
                raise UpstreamError(f"Not run: the tool `{call.tool}` can't be reached.") from None
            except aiohttp.ClientError:  # whose own message has the URL, and so perhaps a key
                raise Unanswered(f"The tool `{call.tool}` broke off its answer.") from None
            if response.status < 300:
                return text
            said = self._scrub(text)[:_SHOWN_OF_AN_ERROR]
            message = f"The tool `{call.tool}` answered HTTP {response.status}: {said}"
            if response.status in (502, 504):  # a proxy's word, which doesn't know what became of the call
                raise Unanswered(message)
            raise UpstreamError(message, retryable=response.status in (408, 429) or response.status >= 500)

        return run

    def _session(self) -> aiohttp.ClientSession:
        if self._client is None:
            self._client = aiohttp.ClientSession(
                # Shorter than servers keep theirs: a call that is lost in that race can't be repeated.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1.5),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
            )
        return self._client


async def _text(response: aiohttp.ClientResponse) -> str:
    body = bytearray()
    while len(body) <= MAX_REPLY and (part := await response.content.readany()):
        body += part
    try:
        text = body[:MAX_REPLY].decode(response.charset or "utf-8", errors="replace")
    except (LookupError, ValueError):
        text = body[:MAX_REPLY].decode(errors="replace")
    return text if len(body) <= MAX_REPLY else f"{text}\n[Cut: the reply went on past {MAX_REPLY >> 20} MiB.]"
