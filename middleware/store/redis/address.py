"""Where a Redis is, from a URL. An error never repeats the URL, which may hold a password."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final, Literal, NamedTuple
from urllib.parse import unquote

_URL = re.compile(
    r"(?:redis|valkey)(?P<tls>s?)(?:\+(?P<kind>cluster|sentinel))?://"
    r"(?:(?P<login>[^/?#]*)@)?(?P<hosts>[^/?#@]*)(?P<path>[^?#]*)(?:\?(?P<query>.*))?"
)
_NODE = re.compile(
    r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<name>\w[\w-]{0,62}(?:\.[\w-]{1,63})*\.?))(?::(?P<port>[0-9]{1,5}))?",
    re.ASCII,
)
_REDIS_PORT = 6379
_SENTINEL_PORT = 26379
_DEFAULT_PREFIX = "scallion"

_TLS_FILES: Final = {"ca_file": "ssl_ca_certs", "cert_file": "ssl_certfile", "key_file": "ssl_keyfile"}
"""Our names for the options that name files, and redis-py's, which are accepted too."""
_OPTIONS = ("prefix", *_TLS_FILES, "sentinel_username", "sentinel_password")
_HOW_TO_ENCODE = "write a password's / ? # and @ as %2F %3F %23 and %40"

Kind = Literal["single", "cluster", "sentinel"]


class Node(NamedTuple):
    host: str
    port: int


class Login(NamedTuple):
    username: str = ""
    password: str = ""


_NO_LOGIN = Login()


@dataclass(frozen=True, kw_only=True)
class RedisAddress:
    """A parsed URL. Neither its `str` nor its `repr` shows a password."""

    kind: Kind
    nodes: tuple[Node, ...]
    """The server, some of the cluster's nodes, or the Sentinels."""
    service: str = ""
    """The name by which the Sentinels know the master."""
    db: int = 0
    prefix: str = _DEFAULT_PREFIX
    tls: bool = False
    tls_files: dict[str, Path] = field(default_factory=dict)
    """By redis-py's names for them."""
    login: Login = field(default=_NO_LOGIN, repr=False)
    sentinel_login: Login = field(default=_NO_LOGIN, repr=False)

    def __str__(self) -> str:
        return "Redis at " + ", ".join(f"{host}:{port}" for host, port in self.nodes)

    def relative_to(self, folder: Path) -> "RedisAddress":
        """The same address, with the paths of its certificates taken from `folder`."""
        return replace(self, tls_files={name: folder / path for name, path in self.tls_files.items()})


def parse_redis_url(url: str) -> RedisAddress:
    """Raises a `ValueError` that says how to mend the URL."""
    found = _URL.fullmatch(url.strip())
    if found is None:
        schemes = "redis://, rediss://, redis+cluster:// or redis+sentinel://"
        raise ValueError(f"expected {schemes}; {_HOW_TO_ENCODE}")
    parts = found.groupdict(default="")
    if "@" in parts["path"]:
        raise ValueError(_HOW_TO_ENCODE)

    kind = _kind(parts["kind"])
    nodes = _nodes(parts["hosts"], kind)
    service, db = _service_and_db(parts["path"], kind)
    options = _options(parts["query"])
    prefix = options.get("prefix", _DEFAULT_PREFIX)
    if not re.fullmatch(r"[\w.-]{1,64}", prefix, re.ASCII):
        raise ValueError("`prefix` is up to 64 letters, digits and . _ -")
    tls_files = {theirs: Path(options[ours]) for ours, theirs in _TLS_FILES.items() if ours in options}
    if tls_files and not parts["tls"]:
        raise ValueError("certificates are for TLS, whose scheme begins with rediss")
    return RedisAddress(
        kind=kind,
        nodes=nodes,
        service=service,
        db=db,
        prefix=prefix,
        tls=bool(parts["tls"]),
        tls_files=tls_files,
        login=_login(parts["login"]),
        sentinel_login=Login(options.get("sentinel_username", ""), options.get("sentinel_password", "")),
    )


def _kind(text: str) -> Kind:
    if text == "cluster":
        return "cluster"
    if text == "sentinel":
        return "sentinel"
    return "single"


def _nodes(hosts: str, kind: Kind) -> tuple[Node, ...]:
    default_port = _SENTINEL_PORT if kind == "sentinel" else _REDIS_PORT
    nodes = tuple(_node(host, default_port) for host in hosts.split(","))
    if len(nodes) > 1 and kind == "single":
        raise ValueError("several hosts need redis+cluster:// or redis+sentinel://")
    return nodes


def _node(text: str, default_port: int) -> Node:
    found = _NODE.fullmatch(text)
    if found is not None:
        port = int(found["port"] or default_port)
        if 0 < port < 65536:
            return Node(found["ipv6"] or found["name"], port)
    raise ValueError(f"expected HOST or HOST:PORT after the scheme; {_HOW_TO_ENCODE}")


def _service_and_db(path: str, kind: Kind) -> tuple[str, int]:
    segments = [unquote(segment) for segment in path.split("/") if segment]
    service = ""
    if kind == "sentinel":
        if not segments:
            raise ValueError("name the master: redis+sentinel://HOST:26379,HOST:26379/MASTER")
        service = segments.pop(0)
    db = "/".join(segments) or "0"
    if not re.fullmatch(r"[0-9]{1,4}", db):
        raise ValueError("the path can only be a database's number, such as /0")
    if kind == "cluster" and int(db) != 0:
        raise ValueError("a cluster has only database 0; set it apart with ?prefix=NAME")
    return service, int(db)


def _options(query: str) -> dict[str, str]:
    """The query's options, under our names for them."""
    our_names = {theirs: ours for ours, theirs in _TLS_FILES.items()}
    options = {}
    for pair in query.split("&"):
        if not pair:
            continue
        given_name, _, encoded = pair.partition("=")
        name = our_names.get(given_name, given_name)
        value = unquote(encoded)
        if name not in _OPTIONS or not value or "\0" in value:
            names = ", ".join(_OPTIONS)
            raise ValueError(f"the URL's options are {names}, each with a value; {_HOW_TO_ENCODE}")
        options[name] = value
    return options


def _login(text: str) -> Login:
    username, colon, password = text.partition(":")
    if username and not colon:
        raise ValueError("write a password after a colon: redis://:PASSWORD@HOST or USER:PASSWORD@HOST")
    return Login(unquote(username), unquote(password))
