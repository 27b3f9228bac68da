"""Runs a handler of the admin listener, and turns however it ends into a reply."""

from collections.abc import Awaitable, Callable
from typing import Any

from gateway.dialects import CHAT
from gateway.http.client_sink import ClientSink
from gateway.http.errors import store_unavailable
from gateway.http.types import HttpRequest, HttpResponse
from middleware.errors import Refusal
from middleware.store.base import StoreError


async def respond(
    request: HttpRequest, handler: Callable[[HttpRequest, ClientSink], Awaitable[Any]]
) -> HttpResponse:
    """Sends what `handler` returns. Errors have OpenAI's shape, and one in mid-body resets the connection."""
    sink = ClientSink(request, CHAT)
    try:
        sink.send_result(await handler(request, sink))
    except (Refusal, StoreError) as error:
        if sink.started:
            sink.abort()
        elif isinstance(error, Refusal):
            sink.fail(error)
        else:
            sink.fail(store_unavailable())
    except BaseException:
        sink.abort()
        raise
    finally:
        response = sink.close()
    return response
