"""Reads a file of exchanges."""

import json
import lzma
from dataclasses import dataclass

from tests.support import wire

_FIELDS = {
    "id": str,
    "host": str,
    "dialect": str,
    "request": str,
    "status": int,
    "content_type": str,
    "body": str,
}


class BadFile(Exception):
    pass


@dataclass(frozen=True)
class Exchange:
    id: str
    host: str
    dialect: str
    request: str
    status: int
    content_type: str
    body: str
    beta: str | None = None

    @property
    def streamed(self):
        return self.content_type.startswith("text/event-stream")


def read_exchanges(path):
    opener = lzma.open if path.suffix == ".xz" else open
    try:
        with opener(path, "rt", encoding="utf-8") as lines:
            found = [_exchange(line, f"{path}:{n}") for n, line in enumerate(lines, 1) if line.strip()]
    except (OSError, EOFError, lzma.LZMAError, UnicodeError) as error:
        raise BadFile(f"{path} can't be read: {getattr(error, 'strerror', None) or error}.") from None
    if not found:
        raise BadFile(f"{path} has no exchanges.")
    return found


def json_object(text):
    """None if the text is anything else."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _exchange(line, where):
    fields = json_object(line)
    if fields is None:
        raise BadFile(f"{where}: the line is not a JSON object.")
    for name, kind in _FIELDS.items():
        if type(fields.get(name)) is not kind:
            raise BadFile(f"{where}: `{name}` must be {'a string' if kind is str else 'a whole number'}.")
    if fields["dialect"] not in wire.PATHS:
        raise BadFile(f"{where}: `dialect` must be one of {', '.join(wire.PATHS)}.")
    if not 200 <= fields["status"] <= 599:
        raise BadFile(f"{where}: `status` must be from 200 to 599.")
    if not isinstance(fields.get("beta"), str | None):
        raise BadFile(f"{where}: `beta` must be a string or null.")
    if "model" not in (json_object(fields["request"]) or {}):
        raise BadFile(f"{where}: `request` must hold a JSON object that has a `model`.")
    return Exchange(**{name: fields[name] for name in _FIELDS}, beta=fields.get("beta"))
