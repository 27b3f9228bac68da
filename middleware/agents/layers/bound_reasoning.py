"""Keeps from a provider the reasoning that it would refuse.

Newer Claude models take a thinking block back only under the instructions, tools and messages that it was
written under (https://platform.claude.com/docs/en/build-with-claude/preserved-thinking). So each reply is
stored with a digest of its prompt, and its reasoning is sent only after that same prompt.

The transcript keeps all reasoning: only what is sent changes.
"""

import hashlib
import re
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from middleware.context import Turn
from middleware.errors import UpstreamError
from middleware.layer import Layer, Next
from middleware.messages import Message, Part, Reasoning, Text, ToolUse
from middleware.transcript import REFUSED

_SETTINGS_IN_THE_PROMPT = ("system", "instructions", "tools")
_DIGEST_BYTES = 12
_blames_reasoning = re.compile(
    r"(?i)bound to a different conversation|invalid\W+(signature|data)\W+in\W+(redacted_)?thinking"
    r"|encrypted.content"
).search


class BoundReasoning(Layer):
    """Leaves stale reasoning out of a model call, if `binds(model)` says that the model minds it.

    Not every change can be seen here: a model's layers and a failover come later. So a call that is refused
    for its reasoning is made once more without any, and that reasoning is never sent again.
    """

    name = "bound_reasoning"
    repeats = True

    def __init__(self, binds: Callable[[str], bool]) -> None:
        self._binds = binds

    async def __call__(self, ctx: Turn, next: Next) -> Message:
        shown = ctx.messages
        try:
            self._leave_out_stale(ctx)
            try:
                reply: Message = await next(ctx)
            except UpstreamError as error:
                is_about_reasoning = error.status == 400 and _blames_reasoning(error.message)
                if not is_about_reasoning or not any(map(_reasoning_in, ctx.messages)):
                    raise
                ctx.messages = [_without_reasoning(message) for message in shown]
                self._leave_out_stale(ctx)
                reply = await next(ctx)
                ctx.run.reasoning_refused = True
        finally:
            ctx.messages = shown
        return reply

    def _leave_out_stale(self, ctx: Turn) -> None:
        """Sets the messages that are sent, and notes the digest of the prompt that they make."""
        transcript = ctx.run.transcript
        binds = self._binds(ctx.model)
        if not binds and not transcript.prompt_digests:
            return
        prompt = hashlib.blake2b(_opening_of(ctx), digest_size=_DIGEST_BYTES)
        sent = []
        for message in ctx.messages:
            reasoning = _reasoning_in(message)
            written_after = transcript.prompt_digests.get(id(reasoning))
            is_stale = binds and written_after not in (None, prompt.hexdigest())
            if is_stale or written_after == REFUSED:
                message = _without_reasoning(message)
            if message.parts:
                sent.append(message)
                prompt.update(_digest_of(message))
        ctx.messages = sent
        ctx.run.prompt_digest = prompt.hexdigest()


def _reasoning_in(message: Message) -> Reasoning | None:
    for part in message.parts:
        if isinstance(part, Reasoning):
            return part
    return None


def _without_reasoning(message: Message) -> Message:
    if _reasoning_in(message) is None:
        return message
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, Text | ToolUse) and part.extra and "id" in part.extra:
            # OpenAI refuses an item under its own id without the reasoning that led to it.
            part = replace(part, extra={name: value for name, value in part.extra.items() if name != "id"})
        if not isinstance(part, Reasoning):
            parts.append(part)
    return replace(message, parts=tuple(parts))


def _opening_of(ctx: Turn) -> bytes:
    """What a prompt has before its messages."""
    tools = [(tool.name, tool.description, tool.parameters) for tool in ctx.tools.values()]
    settings = [ctx.settings.get(name) for name in _SETTINGS_IN_THE_PROMPT]
    return _encoded((ctx.instructions, tools, settings))


def _digest_of(message: Message) -> bytes:
    """It is kept with the message's encodings, so that a step hashes only what is new."""
    digest = message.encodings.get("digest")
    if digest is None:
        digest = hashlib.blake2b(_encoded(message), digest_size=_DIGEST_BYTES).digest()
        message.encodings["digest"] = digest
    return digest


def _encoded(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (UnicodeEncodeError, TypeError):  # a hook's mistake, which the model call reports
        return b""
