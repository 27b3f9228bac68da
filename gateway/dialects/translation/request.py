"""Translates a request: the client's reader, the changes that every target needs, the provider's writer."""

from typing import NamedTuple

from gateway.dialects.common.compaction import with_trigger
from gateway.dialects.common.dialect import CallParams
from gateway.dialects.common.json_values import SHAPE_ERRORS, Json, decode, without_nulls
from gateway.dialects.common.losses import Losses
from gateway.dialects.common.prompt import Prompt, SystemMessage
from gateway.dialects.common.request_writer import RequestWriter, TranslationTarget
from gateway.dialects.common.schemas import format_in_words
from gateway.dialects.common.toolset import Toolset
from gateway.dialects.profiles.profile import Profile
from gateway.dialects.registry import CONVERSATION_DIALECTS
from gateway.dialects.translation.history import regrouped
from gateway.dialects.translation.losses import MAX_QUOTED_NAME, TranslationLosses, Untranslatable
from middleware import Request
from middleware.messages import Message
from middleware.request import request_of


class TranslatedRequest(NamedTuple):
    """A request in the provider's dialect, with what is needed to translate its reply."""

    request: Request
    asked: Json
    """The client's request, decoded."""
    tools: Toolset
    tier: str
    dropped: list[str]
    cut_at: tuple[str, ...]
    """The stop sequences that the target can't take, at which the gateway must cut the text itself."""


def translate_request(
    body: bytes, params: CallParams, dialect: str, target: TranslationTarget, *, compacts: bool = False
) -> TranslatedRequest:
    """Raises `Untranslatable`."""
    client = CONVERSATION_DIALECTS[dialect]
    provider = CONVERSATION_DIALECTS[target.dialect]
    losses = TranslationLosses(target)
    try:
        asked = with_trigger(decode(body)) if compacts else decode(body)
        prompt = client.request_reader(losses, destination=provider.request_writer).read(asked)
        _fit_to_target(prompt, params, target, losses)
        _ask_in_words(prompt, target.profile, losses)
        writer = provider.request_writer(prompt, target, losses)
        fields = _request_fields(writer, target, losses, params.stream)
        request = request_of(fields)
    except SHAPE_ERRORS as error:
        fault = f"{_fault(error)}, at `{losses.place}`" if losses.place else _fault(error)
        raise Untranslatable(f"The request can't be translated from {dialect}: {fault}.") from None
    prompt.tools.keep_only(())  # A stream may stay open for long, and needs only the tools' names.

    return TranslatedRequest(
        request=request,
        asked=asked,
        tools=prompt.tools,
        tier=str(fields.get("service_tier", "")),
        dropped=losses.dropped,
        cut_at=writer.cut_at,
    )


def _fit_to_target(prompt: Prompt, params: CallParams, target: TranslationTarget, losses: Losses) -> None:
    """Makes the changes and the checks that every target needs."""
    prompt.history = regrouped(
        prompt.history, losses, joins_texts=target.dialect not in target.profile.cache_marks_in
    )
    prompt.max_tokens = params.output_cap
    if params.output_cap is not None and target.highest_cap is not None:
        prompt.max_tokens = min(params.output_cap, target.highest_cap)
    last = prompt.history[-1] if prompt.history else None
    if prompt.allows_prefill and isinstance(last, Message) and last.role == "assistant":
        losses.refuse("prefill", "a last message of the assistant's as a ")
    if prompt.tool_choice == "required" and not prompt.tools.functions:
        losses.refuse("tool_choice", "with no tool left, ")


def _ask_in_words(prompt: Prompt, profile: Profile, losses: Losses) -> None:
    """What the model can't be held to, it is asked for at the end of the system text.

    Asking after the last message would change the history from one call to the next.
    """
    asked = []
    if prompt.tool_choice == "required" and prompt.tools.functions and not profile.forced_tools:
        losses.drop("tool_choice")
        tool = f"the tool {prompt.forced_tool}" if prompt.forced_tool else "one of the tools"
        asked.append(f"You must answer by calling {tool}.")
        prompt.tool_choice = "auto"
        prompt.forced_tool = ""
    if prompt.output_format and not profile.structured_output:
        losses.drop(prompt.output_format["type"])
        asked.append(format_in_words(prompt.output_format))
        prompt.output_format = None
    if asked:
        prompt.system.append(SystemMessage(tuple(asked)))


def _request_fields(writer: RequestWriter, target: TranslationTarget, losses: Losses, stream: bool) -> Json:
    fields = {"model": target.model} | without_nulls(writer.write())
    for name in target.drop:
        if name != "model" and name in fields:
            del fields[name]
            losses.drop(name)
    if stream:
        fields["stream"] = True
        fields.update(writer.stream_fields)
    return fields


def _fault(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"`{str(error.args[0])[:MAX_QUOTED_NAME]}` is missing or unknown"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return "a field has the wrong type or size"
