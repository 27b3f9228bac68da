"""What the gateway's own routes share in reading a request."""

from collections.abc import Mapping

from middleware.errors import invalid
from middleware.request import Request


def require_known(body: Request, *names: str) -> None:
    """Refuses a body that has a field other than these, which is most likely misspelt."""
    for name in body:
        if name not in names:
            raise invalid(f"The field `{name[:50]}` is unknown; the fields are {', '.join(names)}.")


def limit_in(query: Mapping[str, str], default: int, most: int) -> int:
    """The size of a page, from the query's `limit`."""
    text = query.get("limit", str(default))
    is_short_number = text.isascii() and text.isdecimal() and len(text) < 5
    if not (is_short_number and 0 < int(text) <= most):
        raise invalid(f"`limit` is from 1 to {most}.")
    return int(text)
