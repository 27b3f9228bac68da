"""Reads an image's `data:` URL."""

import re
from typing import NamedTuple

COMMON_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_DATA_URL = re.compile(r"data:([^;,]+)(?:;[^;,]+)*?;base64,")
_TYPES_BY_START = (
    ("/9j/", "image/jpeg"),
    ("iVBORw0KGg", "image/png"),
    ("R0lGOD", "image/gif"),
    ("UklGR", "image/webp"),
)
"""How each format begins, in base64."""


class InlineImage(NamedTuple):
    """`data_at` is where in the URL the base64 begins."""

    media_type: str
    data_at: int


def inline_image(url: str) -> InlineImage | None:
    """Returns None unless the URL holds base64. The bytes say the type, since clients often mislabel it."""
    header = _DATA_URL.match(url)
    if header is None:
        return None
    for start, media_type in _TYPES_BY_START:
        if url.startswith(start, header.end()):
            return InlineImage(media_type, header.end())
    return InlineImage(header[1].lower().replace("image/jpg", "image/jpeg"), header.end())


def is_of_a_type(url: str, types: tuple[str, ...]) -> bool:
    """An image that must be fetched may be of any."""
    if not url.startswith("data:"):
        return True
    inline = inline_image(url)
    return inline is not None and inline.media_type in types
