"""Reads a reply with an official SDK, which validates each body and event and accumulates a stream."""

import anthropic
import openai

from tests.replay.readings import Said, said_in
from tests.support import wire

_PROVIDERS_ERRORS = (openai.APIError, anthropic.APIError)
_FAULTS = (
    openai.APIResponseValidationError,
    openai.APIConnectionError,
    anthropic.APIResponseValidationError,
    anthropic.APIConnectionError,
)


def validating(sdk):
    sdk._strict_response_validation = True
    return sdk


async def heard_by(sdk, dialect, model, *, stream):
    """Raises whatever the SDK does about a reply that it can't read."""
    read = {"chat": _chat, "responses": _responses, "messages": _messages}[dialect]
    try:
        reply = await read(sdk, wire.request(dialect, model=model), stream)
    except _FAULTS:
        raise
    except _PROVIDERS_ERRORS:
        return Said("error")
    return said_in(dialect, reply.model_dump(warnings=False))


async def _chat(sdk, asked, stream):
    if not stream:
        return await sdk.chat.completions.create(**asked)
    async with sdk.chat.completions.stream(**asked, stream_options={"include_usage": True}) as events:
        await events.until_done()
        reply = events.current_completion_snapshot
    assert reply.choices[0].finish_reason, "the stream has no finish reason"
    return reply


async def _messages(sdk, asked, stream):
    if not stream:
        return await sdk.messages.create(max_tokens=1000, **asked)
    async with sdk.messages.stream(max_tokens=1000, **asked) as events:
        reply = await events.get_final_message()
    assert reply.stop_reason, "the stream has no stop reason"
    return reply


async def _responses(sdk, asked, stream):
    if not stream:
        return await sdk.responses.create(**asked)
    async with sdk.responses.stream(**asked) as events:
        seen = [event async for event in events]
    reply = seen[-1].response
    assert reply.status != "in_progress", "the stream has no last event"
    if reply.status != "failed":
        text = "".join(event.delta for event in seen if event.type == "response.output_text.delta")
        assert text == reply.output_text, "the deltas don't add up to the last event's text"
        done = [event.item.id for event in seen if event.type == "response.output_item.done"]
        assert done == [item.id for item in reply.output], "the items that were done are not the last event's"
    return reply
