"""`TextReply`: a reply of plain text that the gateway makes itself, for `agent/NAME` or an `Answer`."""

from gateway.dialects.common.json_values import Json
from gateway.dialects.common.reply import Block, ModelReply
from gateway.dialects.common.reply_writer import Fields, ReplyWriter
from middleware import Usage


class TextReply:
    """For a stream, call `begin`, `add` and `end`, and send the events of each. Else `add` and `whole`."""

    def __init__(
        self, writer: type[ReplyWriter], *, model: str, reply_id: str, streams: bool, asked: Fields
    ) -> None:
        self._reply = ModelReply(model)
        self._text = self._reply.open(Block("text"))
        self._writer = writer(self._reply, reply_id=reply_id, streams=streams, asked=asked)

    def begin(self, input_tokens: int = 0) -> list[bytes]:
        """Returns the opening events, unless they have been sent."""
        self._reply.usage = Usage(input_tokens)
        return self._writer.flush()

    def add(self, text: str) -> list[bytes]:
        self._reply.add(self._text, text)
        return self._writer.flush()

    def end(self, usage: Usage, cut_off: bool = False) -> list[bytes]:
        events = self._finish(usage, cut_off)
        return events + self._writer.ending()

    def whole(self, usage: Usage, cut_off: bool = False) -> Json:
        self._finish(usage, cut_off)
        return self._writer.whole()

    def _finish(self, usage: Usage, cut_off: bool) -> list[bytes]:
        self._reply.usage = usage
        self._reply.finish = "max_tokens" if cut_off else ""
        if not self._text.pieces:
            self._text.pieces.append("")  # Clients read the first block without looking if there is one.
        return self._writer.flush(last=True)
