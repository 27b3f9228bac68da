"""Cuts a reply at a stop sequence, for a target that takes none.

The provider is read to its end all the same, since only there does it say what it will charge.
"""

from collections.abc import Sequence

from gateway.dialects.common.reply import Block, ModelReply
from gateway.dialects.translation.losses import Untranslatable

_MAX_SEQUENCES = 256
_MAX_LENGTH = 1_024


class StopCutter:
    """Keeps `reply` a copy of `source` up to the first stop sequence in a text. Only texts are searched."""

    def __init__(self, source: ModelReply, sequences: Sequence[str]) -> None:
        """Raises `Untranslatable` for more than can be searched at each event."""
        self._sequences = [sequence for sequence in sequences if sequence]
        self._longest = max(map(len, self._sequences), default=0)
        if len(self._sequences) > _MAX_SEQUENCES or self._longest > _MAX_LENGTH:
            raise Untranslatable(
                f"This model takes {_MAX_SEQUENCES} stop sequences of {_MAX_LENGTH:,} characters at most."
            )
        self._first_characters = {sequence[0] for sequence in self._sequences}
        self._source = source
        self.reply = ModelReply(source.model)
        self._position = 0
        """The place in `source` of the block whose turn it is."""
        self._pieces_read = 0
        self._held = ""
        """The end of that block's text, which may be the start of a sequence."""

    def catch_up(self, last: bool) -> None:
        """Copies what is new. `last` says that `source` will grow no more."""
        source = self._source
        reply = self.reply
        while not reply.stop_sequence and self._position < len(source.blocks):
            block = source.blocks[self._position]
            if len(reply.blocks) == self._position:
                reply.open(Block("text") if block.kind == "text" else block)
            if block.kind == "text":
                self._copy_text(block, reply.blocks[-1], ended=block.ended or last)
                if not reply.blocks[-1].ended:
                    break
            self._position += 1
            self._pieces_read = 0
        reply.model = source.model
        reply.usage = source.usage
        reply.reasoning_tokens = source.reasoning_tokens
        reply.finish = "" if reply.stop_sequence else source.finish

    def _copy_text(self, block: Block, copy: Block, ended: bool) -> None:
        text = self._held + "".join(block.pieces[self._pieces_read :])
        self._pieces_read = len(block.pieces)
        # A model would stop at the sequence that is complete first.
        found = [(text.find(each) + len(each), -len(each), each) for each in self._sequences if each in text]
        if found:
            end, _, self.reply.stop_sequence = min(found)
            safe = end - len(self.reply.stop_sequence)
        else:
            safe = len(text) if ended else self._safe_length(text)
        self.reply.add(copy, text[:safe])
        self._held = text[safe:]
        copy.ended = ended or bool(found)

    def _safe_length(self, text: str) -> int:
        for position in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[position] in self._first_characters:
                return position
        return len(text)
