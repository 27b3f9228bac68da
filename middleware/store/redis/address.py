"""Where a Redis is, from a URL. An error never repeats the URL, which may hold a password."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

_URL = re.compile(
    r"(redis|valkey)(s?)(?:\+(cluster|sentinel))?://(?:([^/?#]*)@)?([^/?#@]*)([^?#]*)(?:\?(.*))?"
)
_NODE = re.compile(
    r"(?:\[([0-9A-Fa-f:.]+)\]|(\w[\w-]{0,62}(?:\.[\w-]{1,63})*\.?))(?::([0-9]{1,5}))?", re.ASCII
)
_TLS_FILES = {"ca_file": "ssl_ca_certs", "cert_file": "ssl_certfile", "key_file": "ssl_keyfile"}
"""Ours, and redis-py's names for them, which are accepted too."""
_OPTIONS = ("prefix", *_TLS_FILES, "sentinel_username", "sentinel_password")
_ENCODE = "write a password's / ? # and @ as %2F %3F %23 and %40"


@dataclass(frozen=True, kw_only=True)
class RedisAddress:
    kind: Literal["single", "cluster", "sentinel"]
    nodes: tuple[tuple[str, int], ...]
    service: str = ""
    db: int = 0
    prefix: str = "scallion"
    tls: bool = False
    tls_files: dict[str, Path] = field(default_factory=dict)
    login: tuple[str, str] = field(default=("", ""), repr=False)
    sentinel_login: tuple[str, str] = field(default=("", ""), repr=False)

    def __str__(self) -> str:
        return "Redis at " + ", ".join(f"{host}:{port}" for host, port in self.nodes)

    def relative_to(self, folder: Path) -> "RedisAddress":
        return replace(self, tls_files={name: folder / path for name, path in self.tls_files.items()})


def parse_redis_url(url: str) -> RedisAddress:
    if (found := _URL.fullmatch(url.strip())) is None:
        raise ValueError(f"expected redis://, rediss://, redis+cluster:// or redis+sentinel://; {_ENCODE}")
    _, tls, kind, login, hosts, path, query = found.groups("")
    if "@" in path:
        raise ValueError(_ENCODE)
    nodes = tuple(_node(host, 26379 if kind == "sentinel" else 6379) for host in hosts.split(","))
    if len(nodes) > 1 and not kind:
        raise ValueError("several hosts need redis+cluster:// or redis+sentinel://")
    steps = [unquote(step) for step in path.split("/") if step]
    if kind == "sentinel" and not steps:
        raise ValueError("name the master: redis+sentinel://HOST:26379,HOST:26379/MASTER")
    service = steps.pop(0) if kind == "sentinel" else ""
    if not re.fullmatch(r"[0-9]{1,4}", db := "/".join(steps) or "0"):
        raise ValueError("the path can only be a database's number, such as /0")
    if kind == "cluster" and int(db):
        raise ValueError("a cluster has only database 0; set it apart with ?prefix=NAME")
    options = _options(query)
    if not re.fullmatch(r"[\w.-]{1,64}", prefix := options.get("prefix", "scallion"), re.ASCII):
        raise ValueError("`prefix` is up to 64 letters, digits and . _ -")
    tls_files = {theirs: Path(options[ours]) for ours, theirs in _TLS_FILES.items() if ours in options}
    if tls_files and not tls:
        raise ValueError("certificates are for TLS, whose scheme begins with rediss")
    username, colon, password = login.partition(":")
    if username and not colon:
        raise ValueError("write a password after a colon: redis://:PASSWORD@HOST or USER:PASSWORD@HOST")
    return RedisAddress(
        kind="cluster" if kind == "cluster" else "sentinel" if kind else "single",
        nodes=nodes,
        service=service,
        db=int(db),
        prefix=prefix,
        tls=bool(tls),
        tls_files=tls_files,
        login=(unquote(username), unquote(password)),
        sentinel_login=(options.get("sentinel_username", ""), options.get("sentinel_password", "")),
    )


def _node(text: str, default_port: int) -> tuple[str, int]:
    found = _NODE.fullmatch(text)
    if found is None or not 0 < (port := int(found[3] or default_port)) < 65536:
        raise ValueError(f"expected HOST or HOST:PORT after the scheme; {_ENCODE}")
    return found[1] or found[2], port


def _options(query: str) -> dict[str, str]:
    options, ours = {}, {theirs: name for name, theirs in _TLS_FILES.items()}
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        if (name := ours.get(name, name)) not in _OPTIONS or not value or "\0" in unquote(value):
            raise ValueError(f"the URL's options are {', '.join(_OPTIONS)}, each with a value; {_ENCODE}")
        options[name] = unquote(value)
    return options
