"""Reads Anthropic's usage, and works out which of a reply's steps it bills.

The top-level counts are those of the model that answered. `iterations` also has compactions, advisors, and
the models that declined before it. Source: platform.claude.com/docs/en/build-with-claude/
refusals-and-fallback/server-side-fallback/pricing, and the anthropic SDK's `BetaUsage`.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from gateway.dialects.common.bill import MAX_STEPS, Bill, Step, reported_cost
from gateway.dialects.common.meter import count_in
from gateway.dialects.profiles.usage import BILLED_REFUSALS, GEO_SURCHARGES
from middleware import Usage
from middleware.usage import NO_USAGE

Counts = dict[str, Any]


def usage_in(counts: Counts) -> Usage:
    written = count_in(counts, "cache_creation_input_tokens")
    return Usage(
        count_in(counts, "input_tokens"),
        count_in(counts, "output_tokens"),
        count_in(counts, "cache_read_input_tokens"),
        written,
        min(count_in(counts.get("cache_creation"), "ephemeral_1h_input_tokens"), written),
        web_searches=count_in(counts.get("server_tool_use"), "web_search_requests"),
    )


def itemize(counts: Counts, handovers: Sequence[Any], refusal: Any) -> tuple[Usage, Bill]:
    """Returns all that was used, and the bill for it.

    `handovers` has the `trigger` of each fallback block. `refusal` is None, or else the `stop_details` of a
    reply that ended in one.
    """
    iterations = counts.get("iterations")
    if type(iterations) is not list:
        iterations = []
    entries = [entry for entry in iterations[:MAX_STEPS] if type(entry) is dict]
    samplings = [entry for entry in entries if entry.get("type") in ("message", "fallback_message")]

    totals = usage_in(counts)
    declined: list[list[Step]] = []
    if any(entry["type"] == "fallback_message" for entry in samplings):
        *declined, answer = [_steps(run) for _, run in groupby(samplings, key=_model_of)]
        # The totals' split of cache writes by lifetime may still be that of a model that declined.
        expected = replace(totals, long_cache_write_tokens=0)
        model = answer[-1].model
    else:
        answer = [Step(usage_in(entry)) for entry in samplings]
        expected = totals
        model = ""
    if not _covers(_sum(answer), expected):
        answer = [Step(replace(totals, web_searches=0), model)]

    apart = [Step(Usage(web_searches=totals.web_searches), model)] if totals.web_searches else []
    for entry in entries:
        if entry.get("type") == "compaction":
            apart.append(Step(usage_in(entry), _model_of(entry)))
        elif entry.get("type") == "advisor_message":
            apart.append(Step(usage_in(entry), _model_of(entry), tier=""))  # assumed never to be fast

    billed = list(apart)
    if refusal is None or _is_billed(answer, refusal):
        billed += answer
    for index, steps in enumerate(declined):
        if _is_billed(steps, handovers[index] if index < len(handovers) else None):
            billed += [replace(step, declined=True) for step in steps]
    used = sum(map(_sum, declined), _sum(answer) + _sum(apart))
    surcharge = GEO_SURCHARGES.get(str(counts.get("inference_geo")), Decimal(1))
    cost, in_dollars = reported_cost(counts)
    return used, Bill(steps=billed, surcharge=surcharge, cost=cost, cost_is_in_dollars=in_dollars)


def _is_billed(declined: Sequence[Step], details: Any) -> bool:
    category = details.get("category") if type(details) is dict else None
    return _sum(declined).output_tokens > 0 or category in BILLED_REFUSALS


def _covers(usage: Usage, totals: Usage) -> bool:
    return (
        usage.prompt_tokens >= totals.prompt_tokens
        and usage.output_tokens >= totals.output_tokens
        and usage.long_cache_write_tokens >= totals.long_cache_write_tokens
    )


def _model_of(entry: Counts) -> str:
    model = entry.get("model")
    return model if type(model) is str else ""


def _steps(entries: Iterable[Counts]) -> list[Step]:
    return [Step(usage_in(entry), _model_of(entry)) for entry in entries]


def _sum(steps: Sequence[Step]) -> Usage:
    return sum((step.usage for step in steps), NO_USAGE)
