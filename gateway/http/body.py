"""Reads a request's body, within a size that also binds once it is inflated.

Every byte is reserved against the listener's `max_buffered` before it is kept.
"""

import asyncio
import gzip
import io
import zlib
from contextlib import suppress
from typing import cast

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from gateway.http.connection import ClientConnection
from gateway.http.types import HttpRequest
from middleware.errors import Refusal, invalid


async def read_body(request: HttpRequest, limit: int, why: str = "max_body") -> bytes:
    """The whole body, inflated. One of more than `limit` bytes is refused, naming `why` as the cause."""
    content = request.content
    connection: ClientConnection = request.protocol  # type: ignore[assignment]
    try:
        if content.is_eof() and content.total_bytes <= limit:
            connection.reserve(content.total_bytes)
            body = content.read_nowait()
        else:
            body = await _wait_for_body(request, limit, why)
    except (web.RequestPayloadError, HttpProcessingError):
        raise invalid("The request's body is not framed as its headers say.") from None
    encoding = request.headers.get("content-encoding")
    if encoding is None:
        return body
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise Refusal(
            "The only content encodings accepted are gzip and deflate.", code="invalid_request", status=415
        )
    body = await asyncio.to_thread(_inflate, body, encoding, limit, why)
    connection.reserve(len(body))
    return body


async def arrives_within(request: HttpRequest, seconds: float) -> bool:
    """Whether all of a small body has come by then. It is left for `read_body`."""
    with suppress(TimeoutError, web.RequestPayloadError, HttpProcessingError):
        async with asyncio.timeout(seconds):
            await request.content.wait_eof()
    return request.content.is_eof()


async def _wait_for_body(request: HttpRequest, limit: int, why: str) -> bytes:
    declared = request.content_length or 0
    if declared > limit:
        raise _too_large(limit, why)
    connection = cast(ClientConnection, request.protocol)
    content = request.content
    connection.reserve(declared)
    if request.headers.get("expect", "").lower() == "100-continue" and connection.transport is not None:
        connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    parts = []
    connection.awaited_body = content
    try:
        async for part in content.iter_any():
            if content.total_bytes > limit:
                raise _too_large(limit, why)
            connection.reserve(content.total_bytes)
            parts.append(part)
    finally:
        connection.awaited_body = None
    return b"".join(parts)


def _inflate(body: bytes, encoding: str, limit: int, why: str) -> bytes:
    try:
        if encoding == "deflate":
            inflated = zlib.decompressobj().decompress(body, limit + 1)
        else:
            inflated = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
    except (zlib.error, OSError, EOFError):
        raise invalid(f"The request's body is not valid {encoding}.") from None
    if len(inflated) > limit:
        raise _too_large(limit, why, " once inflated")
    return inflated


def _too_large(limit: int, why: str, when: str = "") -> Refusal:
    return Refusal(
        f"The request's body is larger than {limit:,} bytes{when} ({why}).", code="request_too_large"
    )
