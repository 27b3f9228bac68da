"""Writes the request for one step of a hosted agent, with the dialect's own `RequestWriter`."""

from gateway.dialects.common.conversation import ConversationDialect
from gateway.dialects.common.json_values import encode, without_nulls
from gateway.dialects.common.losses import Losses
from gateway.dialects.common.prompt import Prompt, SystemMessage
from gateway.dialects.common.request_writer import TranslationTarget
from gateway.dialects.common.toolset import Function, Toolset
from gateway.dialects.profiles.profile import UNKNOWN_MODEL, Profile
from middleware.context import Turn

_USUAL_MAX_TOKENS = 16_000
"""The cap for a dialect that needs one, unless the agent's settings have their own."""


def request_for_step(
    turn: Turn, dialect: ConversationDialect, output_ceiling: int, profile: Profile = UNKNOWN_MODEL
) -> bytes:
    """Returns the body. The turn's settings are in the dialect's own terms, and go over what is written.

    A setting of None takes out a field that would be sent otherwise, and `tools` adds to the turn's.
    """
    target = TranslationTarget(
        dialect.name, turn.model, min(output_ceiling, _USUAL_MAX_TOKENS), profile=profile
    )
    writer = dialect.request_writer(_prompt_of(turn), target, Losses())
    written = without_nulls(writer.write())
    tools = [*written.pop("tools", ()), *(turn.settings.get("tools") or ())]

    head = {"model": turn.model, "stream": True if turn.stream else None}
    fields = {**head, **writer.stateless_fields, **written, **turn.settings}
    fields.update(head)  # No setting overrides these.
    fields["tools"] = tools or None
    if not tools:  # Providers refuse these without tools.
        fields["tool_choice"] = None
        fields["parallel_tool_calls"] = None
    if turn.stream:
        for name, value in writer.stream_fields.items():
            fields.setdefault(name, value)
    return encode(without_nulls(fields))


def _prompt_of(turn: Turn) -> Prompt:
    functions = [
        Function(tool.name, tool.description, tool.parameters, encodings=tool.encodings)
        for tool in turn.tools.values()
    ]
    system = [SystemMessage((turn.instructions,))] if turn.instructions else []
    return Prompt(system=system, history=list(turn.messages), tools=Toolset(functions), from_session=True)
