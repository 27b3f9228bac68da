"""What a model call returns."""

from msgspec import Struct, field
from multidict import CIMultiDict


class Reply(Struct, kw_only=True):
    """A reply in the caller's dialect. The body of a streamed one is empty: it went to the sink."""

    body: bytes = b""
    status: int = 200
    headers: CIMultiDict[str] = field(default_factory=CIMultiDict)


class Answer(Struct, frozen=True):
    """Plain words in place of a model's. The gateway puts them in the caller's dialect, streamed or not."""

    text: str
