"""Parsers of the config's single values. Like those in `middleware.units`, they never repeat the text."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from gateway.config.errors import suggest
from middleware.store.redis.address import RedisAddress, parse_redis_url
from middleware.tools import is_tool_name

CHECKS = ("secrets", "pii", "patterns", "webhook", "judge")
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_FRAMING_HEADERS = (
    "content-length",
    "transfer-encoding",
    "connection",
    "accept-encoding",
    "expect",
    "upgrade",
)


class Address(NamedTuple):
    host: str
    port: int


def parse_address(text: str) -> Address:
    found = re.fullmatch(r"(?:(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]*)):)?([0-9]{1,5})", text.strip())
    if found is None or int(found[3]) > 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:8080")
    host = found[1] or found[2]
    return Address("127.0.0.1" if host is None else host or "0.0.0.0", int(found[3]))


def parse_base_url(text: str) -> SplitResult:
    url = _url(text, ("http", "https"), "https://api.openai.com/v1")
    if "@" in url.netloc:
        raise ValueError("a base URL can't hold a password; use `api_key` or `headers`")
    if url.path.rstrip("/").endswith(("/chat/completions", "/responses", "/messages", "/embeddings")):
        raise ValueError("leave the route off the end: the gateway adds it")
    return url


def parse_region(text: str) -> str:
    if not re.fullmatch(r"[a-z]+(?:-[a-z]+)+-[0-9]", text):
        raise ValueError("expected a region such as eu-west-1")
    return text


def parse_http_url(text: str) -> SplitResult:
    if "@" in (url := _url(text, ("http", "https"), "http://127.0.0.1:9000/lookup")).netloc:
        raise ValueError("a URL can't hold a password; use `headers`")
    return url


def parse_tool_name(text: str) -> str:
    if not is_tool_name(text):
        raise ValueError("a tool's name is up to 64 ASCII letters, digits, _ and -")
    return text


def parse_tool_pattern(text: str) -> str:
    """For a flag that is true or false, or for an MCP server a list of its tools."""
    words = {"true": "*", "yes": "*", "on": "*", "false": "", "no": "", "off": ""}
    return words.get(text.strip().lower(), text)


def parse_reference(text: str) -> str:
    if not re.fullmatch(r"[\w.]+:[\w.]+", text := text.strip()):
        raise ValueError("expected module:attribute")
    return text


def parse_check(text: str) -> str:
    if ":" in text:
        return parse_reference(text)
    spelled = re.sub(r"[ -]", "_", text.strip().lower())
    if (name := {"personal_data": "pii", "pattern": "patterns"}.get(spelled, spelled)) not in CHECKS:
        raise ValueError(
            f"not a known check (your own is written `module:attribute`){suggest(spelled, CHECKS)}"
        )
    return name


def parse_depth(text: str) -> int:
    if not re.fullmatch(r"[0-9]|10", text.strip()):
        raise ValueError("expected a number from 0 to 10")
    return int(text)


def parse_regex(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError):
        raise ValueError("not a valid regular expression") from None
    return text


def parse_proxy(text: str) -> SplitResult:
    return _url(text, ("http",), "http://proxy.example:3128")


def parse_secret(text: str) -> str:
    if not (secret := parse_optional_secret(text)):
        raise ValueError("the secret is empty")
    return secret


def parse_optional_secret(text: str) -> str:
    """A secret read from a file often ends in a newline."""
    if not re.fullmatch(r"[!-~]*", secret := text.strip()):
        raise ValueError("a secret must be printable ASCII without spaces")
    # Taken as it stands, this would be a key that anyone could guess.
    if re.fullmatch(r"\$[A-Z_][A-Z\d_]*|\$\(\w+\)|%\w+%|os\.environ/\w+|\{\{.*\}\}", secret):
        raise ValueError("this looks like an environment variable: write it as ${NAME}")
    return secret


def parse_sha256(text: str) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text := text.strip()):
        raise ValueError("expected 64 hex digits, as from: printf %s SECRET | sha256sum")
    return bytes.fromhex(text)


def parse_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w .@+-]{0,63}", text):
        raise ValueError("a name is up to 64 letters, digits, spaces and . _ @ + -")
    return text


def parse_model_name(text: str) -> str:
    if not 0 < len(text) <= 256 or not text.isprintable():
        raise ValueError("a model's name is 1 to 256 printable characters")
    return text


def parse_header_name(text: str) -> str:
    if not _HEADER_NAME.fullmatch(text):
        raise ValueError("not a valid header name")
    if text.lower() in _FRAMING_HEADERS:
        raise ValueError("the gateway sets this header itself")
    return text.lower()


def parse_header_value(text: str) -> str:
    if not re.fullmatch(r"[ -~]*", value := text.strip()):
        raise ValueError("a header's value must be printable ASCII on one line")
    return value


def parse_store(text: str) -> Path | RedisAddress:
    if text.lstrip().startswith(("redis", "valkey")):
        return parse_redis_url(text)
    if not text.startswith("sqlite:///") or not (path := text.removeprefix("sqlite:///")):
        raise ValueError("expected sqlite:///relative/file.db, sqlite:////absolute/file.db or redis://HOST")
    return parse_path(path)


def parse_cache_store(text: str) -> Path | RedisAddress:
    """The embedded store's cache is in memory, whatever its file."""
    return Path() if text.strip() == "memory" else parse_store(text)


def parse_header_pattern(text: str) -> str:
    if not _HEADER_NAME.fullmatch(text):
        raise ValueError("not a valid header name")
    return text


def parse_path(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError("expected a file's path")
    return Path(text)


def parse_ratio(text: str) -> float:
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(%?)", text.strip())
    if found is None:
        raise ValueError("expected a number such as 0.2 or 20%")
    return float(found[1]) / (100 if found[2] else 1)


def _url(text: str, schemes: tuple[str, ...], example: str) -> SplitResult:
    try:
        url = urlsplit(text := text.strip())
        if re.fullmatch(r"[!-~]+", text) and url.scheme in schemes and url.hostname and url.port != 0:
            url.hostname.encode("idna")
            return url
    except ValueError:
        pass
    raise ValueError(f"expected a URL such as {example}")
