"""Writes the reply to a request for compaction: the model's text, as the one `compaction` item."""

from gateway.dialects.common.compaction import SUMMARY_MARK
from gateway.dialects.common.json_values import PARAGRAPH, Json
from gateway.dialects.common.reply import Unreadable
from gateway.dialects.common.reply_writer import Fields, OutputBlock
from gateway.dialects.responses.reply_writer import ResponsesReplyWriter


class CompactionWriter(ResponsesReplyWriter):
    """Holds every block back, since the item can be written only once the summary is whole."""

    def flush(self, last: bool = False) -> list[bytes]:
        events = super().flush(last)
        # The client would give up its history for what it gets.
        if last and (self._reply.finish or not self._summary().strip()):
            raise Unreadable("gave no whole summary of the conversation")
        return events

    def whole(self) -> Json:
        return super().whole() | {"output": [self._compaction()]}

    def _open(self, block: OutputBlock) -> None:
        """Announces nothing."""

    def _delta(self, block: OutputBlock, text: str) -> None:
        """Sends nothing."""

    def _close(self, block: OutputBlock) -> None:
        """Sends nothing."""

    def _end(self) -> None:
        item = self._compaction()
        self._send("output_item.added", output_index=0, item=item)
        self._send("output_item.done", output_index=0, item=item)
        super()._end()

    def _summary(self) -> str:
        return PARAGRAPH.join([block.text for block in self._output_of("text")])

    def _compaction(self) -> Json:
        content = SUMMARY_MARK + self._summary()
        return {"type": "compaction", "id": f"cmp_{self._id}", "encrypted_content": content}


class CompactedHistoryWriter(CompactionWriter):
    """Answers `/responses/compact`, whose output takes the place of the client's whole input."""

    def _read_request(self, asked: Fields) -> None:
        super()._read_request(asked)
        # A summary doesn't repeat the instructions, and they still hold after it.
        self._kept = [item for item in asked.get("input") if item.get("role") in ("system", "developer")]

    def whole(self) -> Json:
        response = super().whole()
        return {
            "id": response["id"],
            "object": "response.compaction",
            "created_at": response["created_at"],
            "output": [*self._kept, *response["output"]],
            "usage": response["usage"],
        }
