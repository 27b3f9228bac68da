from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from middleware.context import BYTES_PER_TOKEN, Turn, tokens_in
from middleware.layer import Layer
from middleware.messages import Image, Message, Text, ToolResult, ToolUse
from middleware.transcript import Compacted, Transcript

_SHRUNK_TO = 200
_INSTRUCTIONS = (
    "Summarise this conversation for the assistant, who will go on from your summary alone. "
    "Keep what the user wants, what was decided, what was done and found, names, numbers and ids, and "
    "what is left to do. Be brief."
)


class Compaction(Layer):
    """Keeps a step's prompt under the part `at` of the model's window. The transcript itself stays whole.

    It aims well below that, because each compaction costs the provider's prompt cache its prefix.
    """

    name = "compaction"

    def __init__(self, *, at: float = 0.8, model: str = "") -> None:
        if isinstance(at, str) or not 0.05 <= at <= 1:
            raise ValueError("`at` is a part of the window, from 5% to 100%: a number from 0.05 to 1")
        self._at = at
        self._model = model

    async def before(self, ctx: Turn) -> None:
        if ctx.run.replaying or (window := ctx.run.host.window(ctx.model)) is None:
            return
        transcript, limit = ctx.run.transcript, int(window * self._at)
        messages, (counted, covered) = transcript.messages, transcript.counted
        fixed = tokens_in(len(ctx.instructions) + sum(tool.size for tool in ctx.tools.values()))
        estimate = fixed + _tokens(ctx.messages)
        size = max(estimate, counted + _tokens(messages[covered:]) if counted else 0)
        if size <= limit:
            return
        # In the estimate's own terms, which the provider's count has shown to be low by this much.
        room = limit * estimate // size - fixed
        last = len(messages) - (2 if messages[-1].role == "tool" else 1)
        state = replace(transcript.compacted, shrunk_before=max(last, transcript.compacted.shrunk_before))
        if _tokens(view_of(transcript, state)) > room * 0.75:
            cut = _cut(messages, state, last, room // 3)
            if messages[state.start : cut] not in ([], [messages[transcript.turn_start]]):
                summary = await self._summary(ctx, state.summary, messages[state.start : cut], limit)
                state = replace(state, summary=summary, start=cut)
        if state != transcript.compacted:
            transcript.add(state)
        ctx.messages = view_of(transcript)
        if (excess := _tokens(ctx.messages) - room) > 0 and (results := ctx.messages[-1]).role == "tool":
            each = (results.size - excess * BYTES_PER_TOKEN) // len(results.parts) - _SHRUNK_TO
            ctx.messages[-1] = _shrunk(results, max(each, _SHRUNK_TO))
        ctx.run.view = tuple(ctx.messages)

    async def _summary(self, ctx: Turn, summary: str, messages: Sequence[Message], limit: int) -> str:
        """In as many calls as it takes for each to fit the window."""
        model = self._model or ctx.model
        size = max(
            min(limit, int((ctx.run.host.window(model) or limit) * self._at)) * BYTES_PER_TOKEN // 2, 400
        )
        text = "\n".join(line for message in messages for line in written_out(message, size // 4))
        for start in range(0, len(text), size):
            earlier = f"Summary of what came before:\n{summary}\n\nWhat followed:\n" if summary else ""
            summary = (
                await ctx.retell(_INSTRUCTIONS, earlier + text[start : start + size], model) or summary
            )[: size // 2]
        return summary


def view_of(transcript: Transcript, state: Compacted | None = None) -> list[Message]:
    """What the model is shown."""
    state, messages = state or transcript.compacted, transcript.messages
    old = [_shrunk(message, _SHRUNK_TO) for message in messages[state.start : state.shrunk_before]]
    view = old + messages[max(state.start, state.shrunk_before) :]
    if not state.start:
        return view
    summary = Message.user(f"Summary of the conversation so far:\n{state.summary}")
    asked = [messages[transcript.turn_start]] if transcript.turn_start < state.start else []
    return [summary, *asked, *view]


def written_out(message: Message, longest_result: int) -> Iterator[str]:
    for part in message.parts:
        if isinstance(part, Text):
            yield f"{message.role}: {part.text}"
        elif isinstance(part, ToolUse):
            yield f"assistant called {part.name}: {part.arguments[:longest_result]}"
        elif isinstance(part, ToolResult):
            yield f"{'error' if part.is_error else 'result'}: {part.content[:longest_result]}"
        elif isinstance(part, Image):
            yield f"{message.role}: (an image)"


def _cut(messages: Sequence[Message], state: Compacted, last: int, keep_tokens: int) -> int:
    """The first message to keep. It is never a result, which would lose its call."""
    cut, kept = last, _tokens(messages[last:])
    for index in range(last - 1, state.start, -1):
        if (kept := kept + _tokens([_shrunk(messages[index], _SHRUNK_TO)])) > keep_tokens:
            break
        if messages[index].role != "tool":
            cut = index
    return cut


def _tokens(messages: Sequence[Message]) -> int:
    return tokens_in(sum([message.size for message in messages]))


def _shrunk(message: Message, length: int) -> Message:
    if message.role != "tool" or message.size <= 2 * length:
        return message
    parts = (
        replace(
            part,
            content=f"{part.content[:length]}\n[Cut from {len(part.content):,} characters, to save room.]",
        )
        if isinstance(part, ToolResult) and len(part.content) > length + 100
        else part
        for part in message.parts
    )
    return Message("tool", tuple(parts))
