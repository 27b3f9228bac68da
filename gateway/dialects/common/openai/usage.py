"""OpenAI's usage object, read and written. Chat and Responses differ only in the fields' names."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict

from gateway.dialects.common.bill import Bill, Step, reported_cost
from gateway.dialects.common.json_values import Json
from gateway.dialects.common.meter import MAX_COUNT, UsageMeter, count_in
from gateway.dialects.profiles.usage import CACHE_READ_FIELDS, CACHE_WRITE_FIELDS, SERVER_TOOL_FIELDS
from middleware import Usage

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)] | None


class _CacheWrites(msgspec.Struct, gc=False):
    ttl_12h_tokens: int | None = 0


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = 0
    cache_write_tokens: int | None = 0
    cache_write_tokens_details: _CacheWrites | None = None
    audio_tokens: int | None = 0
    reasoning_tokens: int | None = 0
    image_tokens: Any = None
    video_tokens: Any = None
    cached_tokens_details: Any = None


_MaybeDetails = _Details | tuple[()] | None
"""Some servers write an empty object as `[]`."""


class Counts(msgspec.Struct, gc=False):
    """A usage object under chat's names or Responses'. Both count the cache within the prompt."""

    prompt_tokens: _Count = None
    prompt_tokens_details: _MaybeDetails = None
    completion_tokens: _Count = None
    completion_tokens_details: _MaybeDetails = None
    input_tokens: _Count = None
    input_tokens_details: _MaybeDetails = None
    output_tokens: _Count = None
    output_tokens_details: _MaybeDetails = None
    total_tokens: _Count = None

    # What other providers add: see `profiles/usage.py`. A value of any type must leave the rest readable.
    prompt_cache_hit_tokens: Any = None
    num_cached_tokens: Any = None
    cached_tokens: Any = None
    cache_read_input_tokens: Any = None
    cache_creation_input_tokens: Any = None
    server_tool_use_details: Any = None
    server_tool_use: Any = None
    reasoning_tokens: Any = None
    citation_tokens: Any = None
    num_search_queries: Any = None
    cost: Any = None
    cost_details: Any = None
    is_byok: Any = None
    cost_in_usd_ticks: Any = None

    def read_into(self, meter: UsageMeter, web_searches: int = 0) -> bool:
        """Gives the meter counts that don't overlap, and a bill if it needs one. False if there are none."""
        fresh = self.prompt_tokens or self.input_tokens or 0
        output = self.completion_tokens or self.output_tokens or 0
        if not fresh and not output:
            return False
        uncounted = (self.total_tokens or 0) - fresh - output

        read = 0
        written = 0
        inward = self.prompt_tokens_details or self.input_tokens_details
        if inward:
            read = inward.cached_tokens or 0
            written = inward.cache_write_tokens or 0
        if self.prompt_cache_hit_tokens or self.num_cached_tokens or self.cached_tokens:
            read = read or self._first(CACHE_READ_FIELDS)
        if self.cache_read_input_tokens or self.cache_creation_input_tokens:
            read = read or self._first(CACHE_READ_FIELDS)
            written = written or self._first(CACHE_WRITE_FIELDS)
        if self.server_tool_use_details or self.server_tool_use:
            tools = [getattr(self, name) for name in SERVER_TOOL_FIELDS]
            web_searches = max(count_in(each, "web_search_requests") for each in tools) or web_searches

        outward = self.completion_tokens_details or self.output_tokens_details
        reasoning = (outward and outward.reasoning_tokens) or 0
        citations = 0
        if self.citation_tokens is not None or self.num_search_queries is not None:
            # Perplexity counts these beside the output. Others' `reasoning_tokens` here is a part of it.
            reasoning = self._first(["reasoning_tokens"])
            citations = self._first(["citation_tokens"])
            web_searches = self._first(["num_search_queries"])
            output += reasoning + citations
        elif uncounted > 0:
            # What only the total has is thinking, unless it is just what a server left out as cached.
            is_reasoning = outward and uncounted == outward.reasoning_tokens
            if uncounted == read + written and not is_reasoning:
                fresh += uncounted
            else:
                output += uncounted
                reasoning = max(reasoning, uncounted)

        long_written = 0
        if read:
            read = _share(read, fresh)
            fresh -= read
        if written:
            written = _share(written, fresh)
            fresh -= written
            if inward and inward.cache_write_tokens_details:
                long_written = _share(inward.cache_write_tokens_details.ttl_12h_tokens, written)
        audio_input = _fresh(inward, "audio_tokens", fresh) if inward and inward.audio_tokens else 0
        audio_output = _share(outward.audio_tokens, output) if outward and outward.audio_tokens else 0
        usage = Usage(fresh, output, read, written, long_written, audio_input, audio_output, web_searches)
        meter.usage = usage
        meter.reasoning_tokens = reasoning if reasoning > 0 else 0
        meter.bill = None
        has_extras = (
            citations
            or (inward and (inward.image_tokens or inward.video_tokens or inward.cached_tokens_details))
            or (outward and (outward.image_tokens or outward.video_tokens))
        )
        if has_extras or self.cost is not None or self.cost_in_usd_ticks is not None:
            extras = _extras(usage, inward, outward, citations) if has_extras else {}
            meter.bill = self.bill([Step(usage, extras=extras)])
        return True

    def bill(self, steps: Sequence[Step]) -> Bill:
        """Returns a bill for these steps, with the provider's own cost if it gave one."""
        cost, in_dollars = reported_cost(asdict(self))
        return Bill(steps=steps, cost=cost, cost_is_in_dollars=in_dollars)

    def _first(self, names: Iterable[str]) -> int:
        fields = asdict(self)
        return next(filter(None, (count_in(fields, name) for name in names)), 0)


def counts_in(value: Any) -> Counts | None:
    """Reads a usage object that was decoded with the rest of a reply. None if it isn't one."""
    try:
        return msgspec.convert(value, Counts, strict=False)
    except msgspec.ValidationError:
        return None


def usage_object(usage: Usage, reasoning_tokens: int, *, prompt: str, output: str) -> Json:
    """Writes usage for a client. `prompt` and `output` are its dialect's words for the two sides."""
    cache = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        f"{prompt}_tokens": usage.prompt_tokens,
        f"{prompt}_tokens_details": cache,
        f"{output}_tokens": usage.output_tokens,
        f"{output}_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }


def _extras(usage: Usage, inward: _MaybeDetails, outward: _MaybeDetails, citations: int) -> dict[str, int]:
    """Returns the counts that may have rates of their own, each under its rate's name."""
    cached = inward.cached_tokens_details if inward else None
    return {
        "image_input": _fresh(inward, "image_tokens", usage.input_tokens),
        "video_input": _fresh(inward, "video_tokens", usage.input_tokens),
        "image_output": _fresh(outward, "image_tokens", usage.output_tokens),
        "video_output": _fresh(outward, "video_tokens", usage.output_tokens),
        "audio_cache_read": _share(count_in(cached, "audio_tokens"), usage.cache_read_tokens),
        "image_cache_read": _share(count_in(cached, "image_tokens"), usage.cache_read_tokens),
        "citation": citations,
    }


def _fresh(details: _MaybeDetails, name: str, whole: int) -> int:
    """Returns the tokens of one medium, less those that were read from the cache."""
    if not details:
        return 0
    return _share(count_in(asdict(details), name) - count_in(details.cached_tokens_details, name), whole)


def _share(count: int | None, whole: int) -> int:
    """Holds a count that is a part of `whole` between 0 and `whole`."""
    return min(count, whole) if count and count > 0 else 0
