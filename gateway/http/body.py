"""Reads a request's body, within a size that also binds once it is inflated.

Every byte counts against the listener's `max_buffered` as it comes, and a body is never in memory twice.
"""

import asyncio
import gzip
import io
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import cast

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from gateway.http.collector import Collector
from gateway.http.connection import ClientConnection
from gateway.http.holding import Holding
from gateway.http.types import HttpRequest
from middleware.errors import Refusal, invalid
from middleware.offload import in_a_thread

_INFLATED_PART = 2**20
_UNPACED = 512 * 1024
"""A body of up to this size is read as fast as it comes."""


async def read_body(request: HttpRequest, limit: int, why: str = "max_body") -> bytes:
    """The whole body, inflated. One of more than `limit` bytes is refused, naming `why` as the cause."""
    content = request.content
    connection: ClientConnection = request.protocol  # type: ignore[assignment]
    try:
        if content.is_eof() and content.total_bytes <= limit:
            connection.holding.reserve(content.total_bytes)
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
    async with connection.holding.share.inflating:
        return await _inflate(body, encoding, connection.holding, limit, why)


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
    connection.holding.declare(declared)
    if request.headers.get("expect", "").lower() == "100-continue" and connection.transport is not None:
        connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = Collector(declared)
    connection.awaited_body = content
    try:
        async for part in content.iter_any():
            if content.total_bytes > limit:
                raise _too_large(limit, why)
            connection.holding.reserve(content.total_bytes)
            if max(declared, content.total_bytes) <= _UNPACED:
                body.add(part)
                continue
            began = time.thread_time()
            body.add(part)
            connection.holding.share.pacer.charge(time.thread_time() - began)
            await connection.pace_upload(len(part))
        return body.whole()
    finally:
        connection.awaited_body = None
        body.close()


async def _inflate(body: bytes, encoding: str, holding: Holding, limit: int, why: str) -> bytes:
    parts = _deflate_parts(body) if encoding == "deflate" else _gzip_parts(body)
    size = 0
    with closing(Collector(0)) as inflated:
        try:
            while True:
                part = await in_a_thread(holding.share.team, next, parts, b"")
                if not part:
                    return inflated.whole()
                size += len(part)
                if size > limit:
                    raise _too_large(limit, why, " once inflated")
                holding.reserve(len(body) + size)
                inflated.add(part)
        except (zlib.error, OSError, EOFError):
            raise invalid(f"The request's body is not valid {encoding}.") from None


def _gzip_parts(body: bytes) -> Iterator[bytes]:
    reader = gzip.GzipFile(fileobj=io.BytesIO(body))
    return iter(lambda: reader.read(_INFLATED_PART), b"")


def _deflate_parts(body: bytes) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    for start in range(0, len(body), _INFLATED_PART):
        data = body[start : start + _INFLATED_PART]
        while not inflater.eof:
            part = inflater.decompress(data, _INFLATED_PART)
            if not part:
                break
            yield part
            data = inflater.unconsumed_tail


def _too_large(limit: int, why: str, when: str = "") -> Refusal:
    return Refusal(
        f"The request's body is larger than {limit:,} bytes{when} ({why}).", code="request_too_large"
    )
