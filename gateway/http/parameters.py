"""What the gateway's own routes share in reading a request."""

from collections.abc import Mapping

from middleware import Request
from middleware.errors import invalid


def require_known(body: Request, *names: str) -> None:
    for name in body:
        if name not in names:
            raise invalid(f"The field `{name[:50]}` is unknown; the fields are {', '.join(names)}.")


def limit_in(query: Mapping[str, str], default: int, most: int) -> int:
    text = query.get("limit", str(default))
    if not (text.isascii() and text.isdecimal() and len(text) < 5 and 0 < int(text) <= most):
        raise invalid(f"`limit` is from 1 to {most}.")
    return int(text)
