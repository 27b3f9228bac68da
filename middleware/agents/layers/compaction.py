"""Keeps a step's prompt within the model's context window.

Old tool results are cut and earlier turns' passages left out first, and old messages are summarised only if
that is not enough. A tool call always stays with its result. The transcript stays whole: only what the model
is shown changes.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from middleware.agents.history import (
    SHRUNK_LENGTH,
    WindowOf,
    as_text,
    notes_kept,
    shrink_results,
    text_of_note,
    view_after,
    view_of,
)
from middleware.context import Turn, side_call, tokens_in
from middleware.errors import PROMPT_TOO_LONG, UpstreamError
from middleware.layer import Layer
from middleware.messages import Message
from middleware.transcript import Compacted
from middleware.usage import BYTES_PER_TOKEN

_INSTRUCTIONS = (
    "Summarise this conversation for the assistant, who will go on from your summary alone. "
    "Keep what the user wants, what was decided, what was done and found, names, numbers and ids, and "
    "what is left to do. Be brief."
)
_SUMMARISE_ABOVE = 0.75
"""If cutting old results leaves more than this part of the room in use, old messages are summarised."""
_WINDOW_AFTER_OVERFLOW = 0.7
"""The part of a prompt that was too long which is then taken for the window."""
_LEAST_PROGRESS = 0.9
"""A step is repeated only while compacting takes its prompt below this part of the last."""
_MIN_CHUNK_CHARACTERS = 400


class Compaction(Layer):
    """Compacts a prompt that would pass the part `at` of the window. `model` writes the summaries.

    It aims well below that part, because each compaction costs the provider's prompt cache its prefix.
    """

    name = "compaction"

    def __init__(self, window_of: WindowOf, /, *, at: float = 0.8, model: str = "") -> None:
        if isinstance(at, str) or not 0.05 <= at <= 1:
            raise ValueError("`at` is a part of the window, from 5% to 100%: a number from 0.05 to 1")
        self._window_of = window_of
        self._at = at
        self._model = model

    async def before(self, ctx: Turn) -> None:
        if ctx.run.replaying:
            return
        window = ctx.run.assumed_window or self._window_of(ctx.model)
        if window is None:
            return
        limit = int(window * self._at)
        room = _room_for_messages(ctx, limit)
        if room is None:
            return
        transcript = ctx.run.transcript
        compacted = await self._compact(ctx, room, limit)
        if compacted != transcript.compacted:
            transcript.add(compacted)
        ctx.messages = view_of(transcript)
        _cut_newest_results(ctx.messages, room)
        ctx.run.view = tuple(ctx.messages)

    def exit(self, ctx: Turn, token: None, error: BaseException | None) -> None:
        """A prompt that the provider finds too long shows that the window is smaller than was thought."""
        if not isinstance(error, UpstreamError) or error.code != PROMPT_TOO_LONG or len(ctx.messages) < 2:
            return
        window = int((_fixed_tokens(ctx) + _tokens_of(ctx.messages)) * _WINDOW_AFTER_OVERFLOW)
        last = ctx.run.assumed_window
        if not last or window < last * _LEAST_PROGRESS:
            ctx.run.assumed_window = min(window, self._window_of(ctx.model) or window)
            ctx.run.repeats_step = True

    async def _compact(self, ctx: Turn, room: int, limit: int) -> Compacted:
        """Returns the compaction that brings the messages well within `room` tokens, as far as one can."""
        transcript = ctx.run.transcript
        messages = transcript.messages
        newest = len(messages) - 1
        if messages[newest].role == "tool":  # the reply that made the calls stays with their results
            newest -= 1

        shrunk = replace(transcript.compacted, shrunk_before=max(newest, transcript.compacted.shrunk_before))
        # No summary makes the memory or this turn's passages any smaller.
        kept = notes_kept(transcript.notes, 0, transcript.turn_start)
        notes_tokens = tokens_in(sum(len(text_of_note(placed.note).encode()) for placed in kept))
        room -= notes_tokens
        if _tokens_of(view_after(transcript, shrunk)) - notes_tokens <= room * _SUMMARISE_ABOVE:
            return shrunk

        first_kept = _first_to_keep(messages, shrunk.start, newest, max_tokens=room // 3)
        old = messages[shrunk.start : first_kept]
        turn_input = messages[transcript.turn_start]
        if not old or old == [turn_input]:  # the input would be shown beside its own summary
            return shrunk
        summary = await self._summarise(ctx, shrunk.summary, old, limit)
        transcript.is_kept = True  # or a team that is near a limit would pay for this summary at every turn
        return replace(shrunk, summary=summary, start=first_kept)

    async def _summarise(self, ctx: Turn, summary: str, messages: Sequence[Message], limit: int) -> str:
        """Folds messages into the summary so far, in as many calls as it takes for each to fit the window."""
        model = self._model or ctx.model
        window = self._window_of(model) or limit
        prompt_tokens = min(limit, int(window * self._at))
        # A chunk takes half of a prompt, which leaves room for the summary so far.
        chunk_size = max(prompt_tokens * BYTES_PER_TOKEN // 2, _MIN_CHUNK_CHARACTERS)
        max_summary = chunk_size // 2

        text = as_text(messages, max_result=chunk_size // 4)
        for start in range(0, len(text), chunk_size):
            prompt = text[start : start + chunk_size]
            if summary:
                prompt = f"Summary of what came before:\n{summary}\n\nWhat followed:\n{prompt}"
            reply = await side_call(ctx, _INSTRUCTIONS, prompt, model, recap=True)
            if reply:
                summary = reply
            summary = summary[:max_summary]
        return summary


def _room_for_messages(ctx: Turn, limit: int) -> int | None:
    """Returns how many estimated tokens the messages may have, or None if the prompt is within `limit`."""
    transcript = ctx.run.transcript
    fixed = _fixed_tokens(ctx)
    estimate = fixed + _tokens_of(ctx.messages)

    size = estimate
    counted = transcript.counted
    if counted.tokens:
        added = len(transcript.messages) - counted.messages
        added_since = ctx.messages[-added:] if added else []  # as they are shown, with their notes
        size = max(estimate, counted.tokens + _tokens_of(added_since))
    if size <= limit:
        return None
    # The limit is scaled down by as much as the provider's count has shown the estimate to be low.
    return limit * estimate // size - fixed


def _fixed_tokens(ctx: Turn) -> int:
    """The instructions and the tools, which no compaction makes smaller."""
    tools_size = sum(tool.size for tool in ctx.tools.values())
    return tokens_in(len(ctx.instructions) + tools_size)


def _first_to_keep(messages: Sequence[Message], start: int, newest: int, max_tokens: int) -> int:
    """Returns the earliest index after `start` from which the messages fit in `max_tokens`.

    Those from `newest` on are kept in any case. The first is never a result, which would lose its call.
    """
    first_kept = newest
    tokens = _tokens_of(messages[newest:])
    for index in range(newest - 1, start, -1):
        message = messages[index]
        tokens += _tokens_of([shrink_results(message, SHRUNK_LENGTH)])
        if tokens > max_tokens:
            break
        if message.role != "tool":
            first_kept = index
    return first_kept


def _cut_newest_results(view: list[Message], room: int) -> None:
    """As a last resort, cuts the newest tool results evenly, for this step alone."""
    excess_tokens = _tokens_of(view) - room
    if excess_tokens <= 0 or view[-1].role != "tool":
        return
    results = view[-1]
    allowed_size = results.size - excess_tokens * BYTES_PER_TOKEN
    length = allowed_size // len(results.parts) - SHRUNK_LENGTH  # less a margin for each result's note
    view[-1] = shrink_results(results, max(length, SHRUNK_LENGTH))


def _tokens_of(messages: Sequence[Message]) -> int:
    return tokens_in(sum([message.size for message in messages]))
