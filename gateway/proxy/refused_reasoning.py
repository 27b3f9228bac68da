"""Sends a call to its target once more, without the reasoning in its history, if the target refused that.

After a failover or a change of model, a history holds reasoning that another vendor signed or another account
encrypted. Only the provider can tell, and the client would send the same history with every later call.
"""

import msgspec

from gateway.dialects import ConversationDialect
from gateway.dialects.common.past_reasoning import without_reasoning
from gateway.dialects.profiles.replies import refuses_reasoning, says_the_prefix_changed
from gateway.providers.targets import Target
from gateway.proxy.call import ProxiedCall
from middleware import Request, UpstreamError
from middleware.offload import DECODED, offload

_MAX_SEARCHED = 8_192


async def note_refused_reasoning(call: ProxiedCall, target: Target, error: BaseException) -> bool:
    """Returns whether the call should go to `target` again, which then gets it without reasoning."""
    if not isinstance(error, UpstreamError) or error.reply is None or error.status not in (400, 422):
        return False
    if call.turn is not None:  # `BoundReasoning` does this for a hosted agent, and remembers it.
        return False
    said = error.reply.body[:_MAX_SEARCHED].decode(errors="replace")
    if not refuses_reasoning(said) or call.sink.started or target in call.reasoning_refused_by:
        return False
    if says_the_prefix_changed(said) and not target.translations:
        return False  # The client edited its own history, and is told so in its own dialect.
    if await _without_reasoning(call) is None:
        return False
    call.reasoning_refused_by += (target,)
    return True


async def request_for(call: ProxiedCall, target: Target) -> Request:
    """Returns the call's own request, unless `target` has refused its reasoning."""
    if target not in call.reasoning_refused_by:
        return call.request
    return await _without_reasoning(call) or call.request


async def _without_reasoning(call: ProxiedCall) -> Request | None:
    dialect = call.endpoint.dialect
    if not isinstance(dialect, ConversationDialect):
        return None
    history = bytes(call.request.raw(dialect.history_field) or b"[]")
    cleared = await offload(call.team, DECODED * len(history), without_reasoning, history)
    if cleared is None:
        return None
    return call.request.replace(**{dialect.history_field: msgspec.Raw(cleared)})
