"""A request and a response, as a listener's handlers see them."""

from collections.abc import Awaitable, Callable

from aiohttp import HttpVersion, StreamReader, web
from aiohttp.http import RawRequestMessage
from msgspec import Struct
from multidict import CIMultiDictProxy, MultiDictProxy


class HttpRequest(Struct, eq=False):
    """What the gateway uses of aiohttp's `BaseRequest`, under the same names. That is slower to make."""

    method: str
    path: str
    """Decoded, and without the query."""
    raw_path: str
    """As it was sent, with the query."""
    version: HttpVersion
    headers: CIMultiDictProxy[str]
    keep_alive: bool
    content: StreamReader
    protocol: web.RequestHandler
    message: RawRequestMessage
    """All that the parser read of the head."""

    @property
    def query(self) -> MultiDictProxy[str]:
        return self.message.url.query

    @property
    def content_length(self) -> int | None:
        """The parser has checked that it is a number."""
        length = self.headers.get("content-length")
        return None if length is None else int(length)

    # aiohttp's protocol calls these.

    def _cancel(self, error: BaseException) -> None:
        self.content.set_exception(error)

    def _finish(self) -> None:
        pass


HttpResponse = web.StreamResponse
Handler = Callable[[HttpRequest], Awaitable[HttpResponse]]
"""What a listener calls for each request."""
