"""What a model call returns: a provider's `Reply`, or an `Answer` that a layer gives in its place."""

from msgspec import Struct, field
from multidict import CIMultiDict


class Reply(Struct, kw_only=True):
    """A model's reply, in the caller's dialect. A layer may edit it in `after`.

        def after(self, ctx, result):
            if isinstance(result, Reply) and not ctx.stream:
                result.headers["x-served-by"] = ctx.provider
            return result

    Attributes:
        body: The bytes to send. A streamed reply has none: its events have gone to the sink already.
        status: The HTTP status.
        headers: The HTTP headers, in any letter case. Those of a stream leave with `Sink.start`.
    """

    body: bytes = b""
    status: int = 200
    headers: CIMultiDict[str] = field(default_factory=CIMultiDict)


class Answer(Struct, frozen=True):
    """Plain text that a layer returns in place of a model's reply.

        def before(self, ctx):
            if ctx.headers.get("x-ping"):
                return Answer("pong")

    The gateway puts `text` in the caller's dialect, streamed or not. It is a result, so no tap sees it.
    """

    text: str
