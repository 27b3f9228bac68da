"""Our TLS client, against a server on a blocking socket, which controls each byte."""

import hashlib
import json
import os
import socket
import ssl
import threading
from contextlib import suppress

import pytest
import trustme

from tests.support import wire
from tests.support.gateway import NO_RETRY

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n\r\n"
AUTHORITY = trustme.CA()
CERTIFICATE = AUTHORITY.issue_cert("127.0.0.1")


@pytest.fixture
def behind(start, tmp_path):
    """Starts a gateway whose provider runs `handle` on its one connection, with the server's TLS context."""
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    CERTIFICATE.configure_cert(context)
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve(handle):
            with suppress(OSError), server.accept()[0] as plain:
                handle(plain, context)

        async def start_gateway(handle):
            threading.Thread(target=serve, args=(handle,), daemon=True).start()
            url = f"https://127.0.0.1:{server.getsockname()[1]}/v1"
            return await start(base_url=url, provider={"ca_file": "ca.pem"}, stack=NO_RETRY)

        yield start_gateway


def read_body(secure):
    with secure.makefile("rb") as reader:
        head = b"".join(iter(reader.readline, b"\r\n"))
        return reader.read(int(head.lower().partition(b"content-length: ")[2].split()[0]))


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("says_goodbye", [True, False])
async def test_large_bodies_cross_whole_in_both_directions(behind, version, says_goodbye):
    body = json.dumps(wire.request("chat", prompt=os.urandom(3 * 2**20).hex())).encode()
    text = os.urandom(2**19).hex()

    def handle(plain, context):
        context.maximum_version = version
        with context.wrap_socket(plain, server_side=True) as secure:
            name = hashlib.sha256(read_body(secure)).hexdigest()
            secure.sendall(HEAD + json.dumps(wire.whole("chat", words=[text]) | {"id": name}).encode())
            if says_goodbye:
                secure.unwrap()

    got = await (await behind(handle)).send(wire.PATHS["chat"], body)
    assert got.json["id"] == hashlib.sha256(body).hexdigest()
    assert got.json["choices"][0]["message"]["content"] == text


async def test_a_reply_that_is_tampered_with_is_not_taken_for_whole(behind):
    def handle(plain, context):
        with context.wrap_socket(plain, server_side=True) as secure:
            read_body(secure)
            secure.sendall(HEAD + json.dumps(wire.whole("chat")).encode())
            os.write(secure.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))

    got = await (await behind(handle)).call()
    assert (got.status, "before its reply was complete" in got.message) == (502, True)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(b"HTTP/1.1 400 Bad Request\r\n\r\n", "TLS handshake failed"), (b"", "connection failed")],
)
async def test_a_server_without_tls_is_named(behind, answer, cause):
    def handle(plain, context):
        plain.recv(2**16)
        plain.sendall(answer)

    got = await (await behind(handle)).call()
    assert (got.status, cause in got.message) == (502, True), got.message
