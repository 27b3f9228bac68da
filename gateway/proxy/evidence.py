"""Says what a call and its failure show about a target's health, for the target's breaker."""

from gateway.providers.breaker import Blame, CallKind
from gateway.proxy.call import ProxiedCall
from gateway.proxy.failures import is_about_the_account

_LARGE_PROMPT_TOKENS = 32_000
_USUAL_TIERS = ("", "auto", "default", "standard", "standard_only")
_FEATURE_HEADERS = ("anthropic-beta", "openai-beta", "openai-organization", "openai-project")
_AMPLE_CONNECT_SECONDS = 10


def kind_of(call: ProxiedCall) -> CallKind:
    """Tells the call from its team's others, by what a provider is known to treat differently."""
    headers = call.headers if call.received is None else call.received.headers
    features = [headers.get(name) for name in _FEATURE_HEADERS]
    tier = call.params.tier if has_a_tier_of_its_own(call) else ""
    is_large = call.estimate().input_tokens >= _LARGE_PROMPT_TOKENS
    return CallKind(call.team, call.stream, is_large, hash((tier, call.query, *features)))


def has_a_tier_of_its_own(call: ProxiedCall) -> bool:
    """A tier such as `flex` has its own capacity, limits and pace."""
    return call.params.tier not in _USUAL_TIERS


def blame_for(error: BaseException, call: ProxiedCall, *, was_sent: bool) -> Blame:
    """Says what may have caused an error that counts against a breaker."""
    if not was_sent:
        # The provider has seen nothing of the request, but a team may allow too little time to connect.
        return Blame.PROVIDER if call.connect_seconds >= _AMPLE_CONNECT_SECONDS else Blame.EITHER
    if has_a_tier_of_its_own(call) and not is_about_the_account(error):
        return Blame.CALL
    return Blame.EITHER
