"""Checks that every model that the config names has a price, if a budget in dollars must count its calls.

A model that only a pattern admits can't be checked here. A call to one that has no price is refused.
"""

from collections.abc import Sequence

from gateway.auth.permissions import Access
from gateway.config import Loaded
from gateway.config.listings import all_listings
from gateway.config.schema import Config
from gateway.providers.model_router import ModelRouter
from middleware.limits.rules import USD, Limit, LimitIndex


def check_prices(
    loaded: Loaded, *, router: ModelRouter, budgets: LimitIndex, callers: Sequence[Access]
) -> None:
    """`callers` are the config's keys."""
    config = loaded.config
    judges = _judge_models(config)
    for model in sorted(_named_models(config, router, callers) | judges):
        if any(target.price("") for target in router.own_targets(model)):
            continue
        if model in judges:  # a judge's call is paid for by whoever is being judged
            payers = callers
        else:
            payers = [caller for caller in callers if _can_reach(caller, model, config)]
        budget = _first_dollar_budget(model, payers, budgets)
        entry = router.entry_for(model)
        if budget is not None and entry is not None:
            cause = f"`{loaded.errors.shown(model)}` has no known price, and {budget.label} must count it"
            loaded.errors.add(("models", entry), f"{cause}; add `price: {{input: ..., output: ...}}`")


def _judge_models(config: Config) -> set[str]:
    guardrails = [listing.options for listing in all_listings(config) if listing.name == "guardrail"]
    return {options.model for options in guardrails if options.model}


def _named_models(config: Config, router: ModelRouter, callers: Sequence[Access]) -> set[str]:
    """The models that `models`, their fallbacks, the agents and the keys' lists name with no wildcard."""
    names = set(router.exact_names)
    for model in config.models.values():
        names.update(model.fallbacks)
    for agent in config.agents.values():
        names.add(agent.model)
    for caller in callers:
        names.update(caller.models_spelled_out())
    return names


def _can_reach(caller: Access, model: str, config: Config) -> bool:
    """Whether the caller may call the model, itself or through an agent."""
    return caller.may_use(model) or any(config.agents[agent].model == model for agent in caller.agents)


def _first_dollar_budget(model: str, payers: Sequence[Access], budgets: LimitIndex) -> Limit | None:
    for payer in payers:
        for limit in budgets.for_identity(payer.identity):
            if limit.measure == USD and not limit.rule.shadow and limit.covers(model):
                return limit
    return None
