"""Listening sockets, made apart from any server so that workers can be handed them."""

import errno
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from gateway.config.values import Address

BACKLOG = 4096
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)

Sockets = Sequence[Sequence[socket.socket]]
"""For each address, a socket for each of its host's IP addresses."""


class ListenError(Exception):
    """An address can't be listened on. The text names it and the cause."""


@contextmanager
def bound(*addresses: Address) -> Iterator[Sockets]:
    """Listens on each address until the block ends. Raises `ListenError`."""
    with ExitStack() as opened:
        yield [_listen_on(address, opened) for address in addresses]


def url_of(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _listen_on(address: Address, opened: ExitStack) -> list[socket.socket]:
    try:
        return _bind_all(address, opened)
    except (OSError, UnicodeError) as error:
        raise ListenError(f"can't listen on {address.host}:{address.port}: {_cause_of(error)}") from None


def _bind_all(address: Address, opened: ExitStack) -> list[socket.socket]:
    found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    distinct = dict.fromkeys((family, ip_address) for family, _, _, _, ip_address in found)
    sockets = []
    for family, ip_address in distinct:
        try:
            listening = socket.create_server(ip_address, family=family, backlog=BACKLOG)
        except OSError as error:
            # `localhost` can name an IPv6 address on a machine that has none.
            if len(found) > 1 and family == socket.AF_INET6 and error.errno in _NO_IPV6:
                continue
            raise
        sockets.append(opened.enter_context(listening))
    if not sockets:
        raise OSError(errno.EADDRNOTAVAIL, "")
    return sockets


def _cause_of(error: OSError | UnicodeError) -> str:
    if isinstance(error, UnicodeError):
        return "not a host's name"
    if error.errno is not None and error.errno > 0:
        return os.strerror(error.errno)
    return str(error.strerror)  # the resolver's numbers are negative, and it has its own texts
