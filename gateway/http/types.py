"""aiohttp's request and response, under the names that the rest of the gateway imports."""

from collections.abc import Awaitable, Callable

from aiohttp import web

HttpRequest = web.BaseRequest
HttpResponse = web.StreamResponse
Handler = Callable[[HttpRequest], Awaitable[HttpResponse]]
"""What a listener calls for each request."""
