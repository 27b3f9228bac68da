"""Our own HTTP client against odd servers, beside aiohttp's client where both should agree."""

import asyncio
import base64
import gzip
import json
import socket
import ssl
import zlib
from contextlib import AsyncExitStack, suppress

import aiohttp
import pytest
import trustme

from gateway.transport import pool
from tests.support import wire
from tests.support.gateway import NO_RETRY, until
from tests.support.provider import Provider

BODY = json.dumps(wire.whole("chat")).encode()
OK = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n"


def sized(body=BODY, lines=b""):
    return OK + lines + b"content-length: %d\r\n\r\n%b" % (len(body), body)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


async def read_request(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(head.lower().partition(b"content-length: ")[2].split()[0]))


@pytest.fixture
async def serve():
    """Starts a server that runs a coroutine for each connection. Gives its port and its connections."""
    async with AsyncExitStack() as servers:

        async def start_server(handle, host="127.0.0.1", port=0):
            connections = []

            async def guarded(reader, writer):
                connections.append(asyncio.current_task())
                servers.callback(connections[-1].cancel)
                with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
                    await handle(reader, writer)
                writer.close()

            server = await asyncio.start_server(guarded, host, port)
            servers.callback(server.close)
            return server.sockets[0].getsockname()[1], connections

        yield start_server


def replying(data, size=10**9, times=1):
    async def handle(reader, writer):
        for _ in range(times):
            await read_request(reader)
            for at in range(0, len(data), size):
                writer.write(data[at : at + size])
                await asyncio.sleep(0)

    return handle


GOOD = {
    "length": sized(),
    "chunked": CHUNKED + chunk(BODY[:9]) + chunk(BODY[9:]) + chunk(b""),
    "extension and trailer": CHUNKED + b"%x;a=b\r\n%b\r\n0\r\nx-late: 1\r\n\r\n" % (len(BODY), BODY),
    "close-delimited": OK + b"\r\n" + BODY,
    "HTTP/1.0": sized().replace(b"1.1", b"1.0", 1),
    "1xx": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nx-late: 1\r\n\r\n" + sized(),
    "gzip": sized(gzip.compress(BODY), b"content-encoding: gzip\r\n"),
    "deflate": sized(zlib.compress(BODY), b"content-encoding: deflate\r\n"),
    "empty and latin-1 headers": sized(lines=b"x-empty:\r\nx-name: caf\xe9\r\n"),
}
BAD = {
    "nothing": b"",
    "not HTTP": b"SSH-2.0-OpenSSH\r\n\r\n",
    "half a head": OK,
    "short body": sized()[:-5],
    "no last chunk": CHUNKED + chunk(BODY),
    "bad chunk": CHUNKED + b"zz\r\n",
    "two lengths": sized(lines=b"content-length: 3\r\n"),
    "length and chunks": sized(chunk(BODY) + chunk(b""), b"transfer-encoding: chunked\r\n"),
    "huge header": sized(lines=b"x: %b\r\n" % (b"x" * 70_000)),
    "many headers": sized(lines=b"x: y\r\n" * 20_000),
    "corrupt gzip": sized(b"\x1f\x8b" + BODY, b"content-encoding: gzip\r\n"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*GOOD, *BAD])
@pytest.mark.parametrize("pieces", [1, 200])
async def test_we_agree_with_aiohttps_client(start, serve, name, pieces):
    data = GOOD.get(name) or BAD[name]
    port, _ = await serve(replying(data, len(data) // pieces + 1))
    gateway = await start(base_url=f"http://127.0.0.1:{port}/v1", stack=NO_RETRY)
    ours = await gateway.call()
    theirs = gateway.send(f"http://127.0.0.1:{port}/", b"{}")
    if name in GOOD:
        assert (ours.status, ours.body, (await theirs).body) == (200, BODY, BODY)
        assert "x-late" not in ours.headers
    else:
        assert (ours.status, ours.code) == (502, "upstream_error")
        with pytest.raises((aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError)):
            await asyncio.wait_for(theirs, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (sized(gzip.compress(BODY)[:-8], b"content-encoding: gzip\r\n"), "cut short"),
        (sized(lines=b"content-encoding: br\r\n"), "can't read"),
        (sized(gzip.compress(b" " * 2**20) * 300, b"content-encoding: gzip\r\n"), "inflates too far"),
        (b"HTTP/1.1 100 Continue\r\n\r\n" * 5000, "KiB of headers"),
        (CHUNKED + chunk(BODY) + b"0\r\nx: " + b"x" * 10**6, "KiB of headers"),
        (b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n", "not valid HTTP"),
    ],
    ids=range(6),
)
async def test_what_would_grow_without_bound_or_pass_unread_is_an_error(start, serve, data, cause):
    port, _ = await serve(replying(data))
    got = await (await start(base_url=f"http://127.0.0.1:{port}/v1", stack=NO_RETRY)).call()
    assert (got.status, cause in got.message) == (502, True), got.message


async def test_a_gzipped_stream_is_metered_and_passed_inflated(start, serve):
    events = b"".join(wire.events("messages"))
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-encoding: gzip\r\n\r\n"
    port, _ = await serve(replying(head + gzip.compress(events), 16))
    gateway = await start(base_url=f"http://127.0.0.1:{port}/v1")
    got = await gateway.call("messages", stream=True)
    assert (got.body, got.headers.get("content-encoding")) == (events, None)
    assert (await gateway.usage())["usd"] == 0.00022


@pytest.mark.parametrize(
    ("data", "opened"),
    [
        (sized(), 1),
        (sized(lines=b"connection: close\r\n"), 3),
        (sized() + sized(b"{}"), 3),
        (sized() + b"junk", 3),
    ],
    ids=["kept", "asked to close", "a second reply", "junk"],
)
async def test_a_connection_is_reused_only_if_it_is_clean(start, serve, data, opened):
    port, connections = await serve(replying(data, times=99))
    gateway = await start(base_url=f"http://127.0.0.1:{port}/v1", stack=NO_RETRY)
    assert [(await gateway.call()).body for _ in range(3)] == [BODY] * 3
    assert len(connections) == opened


async def test_a_kept_connection_that_was_closing_costs_no_call(start, serve):
    async def handle(reader, writer):
        await replying(sized())(reader, writer)
        await reader.read(1)

    port, connections = await serve(handle)
    gateway = await start(base_url=f"http://127.0.0.1:{port}/v1", stack=NO_RETRY)
    assert (await gateway.statuses(3), len(connections)) == ([200] * 3, 3)
    assert (await gateway.usage())["estimated_usd"] == 0


async def test_an_idle_connection_expires(start, serve, monkeypatch):
    monkeypatch.setattr(pool, "_MAX_IDLE_SECONDS", 0)
    port, connections = await serve(replying(sized(), times=99))
    assert (await (await start(base_url=f"http://127.0.0.1:{port}/v1")).call()).status == 200
    await until(connections[0].done)


@pytest.mark.slow
async def test_a_reply_during_the_upload_is_passed_on(start, serve):
    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(sized(b'{"error": "too big"}').replace(b"200 OK", b"413 No"))
        await asyncio.Event().wait()

    port, connections = await serve(handle)
    gateway = await start(base_url=f"http://127.0.0.1:{port}/v1")
    for _ in range(2):
        got = await gateway.call(prompt="x" * 30 * 2**20)
        assert (got.status, got.json) == (413, {"error": "too big"})
    assert len(connections) == 2


async def test_a_change_in_dns_is_followed(start, serve, monkeypatch):
    monkeypatch.setattr(pool, "_MAX_AGE_SECONDS", 0)
    ports = []

    async def resolve(host, port, **_):
        address = ("127.0.0.1", ports[-1] if host == "provider.test" else port)
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", address)]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", resolve)
    gateway = await start(base_url="http://provider.test/v1")
    for name in ("old", "new"):
        ports.append((await serve(replying(sized(b'{"id": "%b"}' % name.encode()), times=99)))[0])
        assert (await gateway.call()).json == {"id": name}


@pytest.fixture
async def secure(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with Provider().running(context) as provider:
        yield provider


async def test_tls_checks_the_certificate_and_the_host(start, secure):
    for host, options, cause in [
        ("localhost", {}, "local issuer"),
        ("127.0.0.1", {"ca_file": "ca.pem"}, "mismatch"),
    ]:
        got = await (await start(base_url=f"https://{host}:{secure.port}/v1", provider=options)).call()
        assert (got.status, "certificate was rejected" in got.message, cause in got.message) == (
            502,
            True,
            True,
        )
    assert secure.seen == []
    gateway = await start(base_url=f"https://localhost:{secure.port}/v1", provider={"ca_file": "ca.pem"})
    for streamed in (False, True, False):
        assert await gateway.sdk_text("chat", stream=streamed) == wire.TEXT
    assert (await gateway.call(prompt="x" * 2**20)).status == 200


async def test_a_reload_takes_up_a_ca_file_that_was_replaced(start, secure, tmp_path):
    right = (tmp_path / "ca.pem").read_bytes()
    wrong = trustme.CA().cert_pem.bytes()
    gateway = await start(base_url=f"https://localhost:{secure.port}/v1", provider={"ca_file": "ca.pem"})
    for authority, status in [(right, 200), (wrong, 502), (right, 200)]:
        (tmp_path / "ca.pem").write_bytes(authority)
        assert await gateway.app.reload()
        assert (await gateway.call()).status == status


async def test_tls_goes_through_a_connect_proxy(start, secure, serve):
    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def proxy(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        if b"Basic " + base64.b64encode(b"me:p@ssword") not in heads[-1]:
            writer.write(b"HTTP/1.1 407 No\r\n\r\n")
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", secure.port)
        writer.write(b"HTTP/1.1 200 Connected\r\n\r\n")
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async def through(password):
        options = {"ca_file": "ca.pem", "proxy": f"http://me:{password}@127.0.0.1:{port}"}
        return await start(base_url=f"https://localhost:{secure.port}/v1", provider=options)

    heads, (port, _) = [], await serve(proxy)
    assert await (await through("p%40ssword")).sdk_text("messages", stream=True) == wire.TEXT
    assert heads[0].startswith(b"CONNECT localhost:%d HTTP/1.1\r\n" % secure.port)
    assert "proxy-authorization" not in secure.seen[0].headers
    refused = await (await through("wrong")).call()
    assert refused.message == "The provider `p` can't be reached: the proxy answered CONNECT with 407."
