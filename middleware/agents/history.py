"""A transcript as a model is shown it: as messages after compaction, or written out to be summarised.

Nothing here changes a transcript.
"""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from middleware.messages import Image, Message, Part, Text, ToolResult, ToolUse
from middleware.transcript import Compacted, Transcript

WindowOf = Callable[[str], int | None]
"""Returns a model's context window in tokens, if that is known."""

SHRUNK_LENGTH = 200
"""How many characters of an old tool result the model is still shown."""
_MIN_SAVING = 100
"""A result is cut only if that saves more characters than these, since a note takes their place."""


def view_of(transcript: Transcript, compacted: Compacted | None = None) -> list[Message]:
    """Returns the messages that the model is shown, or would be shown after `compacted`."""
    if compacted is None:
        compacted = transcript.compacted
    messages = transcript.messages
    first_whole = max(compacted.start, compacted.shrunk_before)

    view = []
    if compacted.start:
        view.append(Message.user(f"Summary of the conversation so far:\n{compacted.summary}"))
        if transcript.turn_start < compacted.start:  # the turn's own input is always shown as it is
            view.append(messages[transcript.turn_start])
    view += [shrink_results(message, SHRUNK_LENGTH) for message in messages[compacted.start : first_whole]]
    view += messages[first_whole:]
    return view


def shrink_results(message: Message, length: int) -> Message:
    """Returns the message with each of its long tool results cut to `length` characters."""
    if message.role != "tool" or message.size <= 2 * length:
        return message
    return Message("tool", tuple(_shrink_part(part, length) for part in message.parts))


def _shrink_part(part: Part, length: int) -> Part:
    if not isinstance(part, ToolResult) or len(part.content) <= length + _MIN_SAVING:
        return part
    note = f"[Cut from {len(part.content):,} characters, to save room.]"
    return replace(part, content=f"{part.content[:length]}\n{note}")


def as_text(messages: Iterable[Message], max_result: int) -> str:
    """Writes messages out as plain text, with tools' arguments and results cut to `max_result` characters."""
    lines: list[str] = []
    for message in messages:
        lines += _lines_of(message, max_result)
    return "\n".join(lines)


def _lines_of(message: Message, max_result: int) -> Iterator[str]:
    for part in message.parts:
        if isinstance(part, Text):
            yield f"{message.role}: {part.text}"
        elif isinstance(part, ToolUse):
            yield f"assistant called {part.name}: {part.arguments[:max_result]}"
        elif isinstance(part, ToolResult):
            label = "error" if part.is_error else "result"
            yield f"{label}: {part.content[:max_result]}"
        elif isinstance(part, Image):
            yield f"{message.role}: (an image)"
