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
"""For each address, one for each of its host's IP addresses."""


class ListenError(Exception):
    pass


@contextmanager
def bound(*addresses: Address) -> Iterator[Sockets]:
    with ExitStack() as opened:
        yield [_bind(address, opened) for address in addresses]


def url_of(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _bind(address: Address, opened: ExitStack) -> list[socket.socket]:
    sockets = []
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        for family, place in dict.fromkeys((each[0], each[4]) for each in found):
            try:
                sockets.append(
                    opened.enter_context(socket.create_server(place, family=family, backlog=BACKLOG))
                )
            except OSError as error:
                # `localhost` can name an IPv6 address on a machine that has none.
                if len(found) == 1 or family != socket.AF_INET6 or error.errno not in _NO_IPV6:
                    raise
        if not sockets:
            raise OSError(errno.EADDRNOTAVAIL, "")
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else getattr(error, "strerror", "not a host's name")
        raise ListenError(f"can't listen on {address.host}:{address.port}: {cause}") from None
    return sockets
