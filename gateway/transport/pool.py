"""Keep-alive connections to one origin, over TLS and through a proxy where asked."""

import asyncio
import base64
import os
import re
import socket
import ssl
import time
from collections import deque
from functools import cache
from pathlib import Path
from urllib.parse import SplitResult, unquote

import aiohappyeyeballs

from gateway.transport.connection import MAX_HEAD, Connection

_MAX_IDLE = 1_024
_MAX_IDLE_SECONDS = 30
_MAX_AGE_SECONDS = 300
"""Each new connection resolves the name again, so this is how long a change in DNS can go unnoticed."""


class Unreachable(Exception):
    """Nothing was sent. The text names the cause, and no address or credential."""


class Pool:
    def __init__(
        self, url: SplitResult, proxy: SplitResult | None = None, ca_file: Path | None = None
    ) -> None:
        self._host = str(url.hostname)
        self._port = url.port or (443 if url.scheme == "https" else 80)
        self._tls = _tls_context(ca_file) if url.scheme == "https" else None
        self._proxy = proxy
        self._idle: deque[Connection] = deque()

    def take_idle(self) -> Connection | None:
        """The most recently used, so that a surplus grows old and is closed."""
        while self._idle:
            connection = self._idle.pop()
            if connection.usable:
                return connection
        return None

    async def connect(self, seconds: float = 10) -> Connection:
        try:
            async with asyncio.timeout(seconds):
                return await self._connect()
        except TimeoutError:
            raise Unreachable(f"no connection within {seconds:g} s") from None
        except ssl.SSLCertVerificationError as error:
            raise Unreachable(f"its TLS certificate was rejected ({error.verify_message})") from None
        except ssl.SSLError as error:
            raise Unreachable(f"the TLS handshake failed ({error.reason})") from None
        except socket.gaierror:
            raise Unreachable("its name does not resolve") from None
        except OSError as error:
            cause = os.strerror(error.errno).lower() if error.errno else "the connection failed"
            raise Unreachable(cause) from None

    def close_idle(self, only_expired: bool = True) -> None:
        cutoff = time.monotonic() - (_MAX_IDLE_SECONDS if only_expired else 0)
        while self._idle and self._idle[0].idle_since <= cutoff:
            self._idle.popleft().close()

    def _keep(self, connection: Connection) -> None:
        connection.idle_since = now = time.monotonic()
        if len(self._idle) < _MAX_IDLE and now - connection.opened_at < _MAX_AGE_SECONDS:
            self._idle.append(connection)
        else:
            connection.close()

    async def _connect(self) -> Connection:
        loop, proxy = asyncio.get_running_loop(), self._proxy
        host, port = (proxy.hostname, proxy.port or 80) if proxy else (self._host, self._port)
        addresses = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        began = time.monotonic()
        sock = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=0.25)
        try:
            # A call can be silent for minutes, which is long enough for a NAT to forget it.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if hasattr(socket, "TCP_KEEPIDLE"):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
            if proxy:
                await self._tunnel(sock, proxy)
            _, connection = await loop.create_connection(
                lambda: Connection(self._keep),
                sock=sock,
                ssl=self._tls,
                server_hostname=self._host if self._tls else None,
            )
        except BaseException:
            sock.close()
            raise
        connection.handshake_seconds = time.monotonic() - began
        return connection

    async def _tunnel(self, sock: socket.socket, proxy: SplitResult) -> None:
        loop = asyncio.get_running_loop()
        target = f"[{self._host}]:{self._port}" if ":" in self._host else f"{self._host}:{self._port}"
        head = f"CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n"
        if proxy.username is not None:
            login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
            head += f"proxy-authorization: Basic {base64.b64encode(login.encode()).decode()}\r\n"
        await loop.sock_sendall(sock, f"{head}\r\n".encode())
        reply = b""
        while b"\r\n\r\n" not in reply:
            reply += (data := await loop.sock_recv(sock, 4096))
            if not data or len(reply) > MAX_HEAD:
                raise Unreachable("the proxy did not answer CONNECT")
        status = re.match(rb"HTTP/1\.\d (\d{3})", reply)
        if status is None or not status[1].startswith(b"2"):
            raise Unreachable(
                f"the proxy answered CONNECT with {status[1].decode() if status else 'garbage'}"
            )


@cache
def _tls_context(ca_file: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=ca_file)
    context.set_alpn_protocols(["http/1.1"])
    return context
