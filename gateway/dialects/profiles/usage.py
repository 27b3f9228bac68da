"""Where providers report usage, and what they bill beyond their catalogue's rates.

Each rule names its source. "Observed" means seen in recorded replies, and "assumed" that it was not checked.
"""

import re
from decimal import Decimal
from types import MappingProxyType

# Other names for the counts in OpenAI's usage object, each with who uses it. A name is read only if
# `prompt_tokens_details` lacks the count, and is also a field of `Counts` in `common/openai/usage.py`.

CACHE_READ_FIELDS = MappingProxyType(
    {
        "prompt_cache_hit_tokens": "DeepSeek; observed",
        "num_cached_tokens": "Mistral; observed",
        "cached_tokens": "Moonshot and Together; assumed",
        "cache_read_input_tokens": "proxies in front of Claude; assumed",
    }
)
CACHE_WRITE_FIELDS = MappingProxyType({"cache_creation_input_tokens": "proxies in front of Claude; assumed"})
SERVER_TOOL_FIELDS = MappingProxyType(
    {
        "server_tool_use_details": "OpenRouter; observed",
        "server_tool_use": "Anthropic's name, which proxies pass on; assumed",
    }
)
"""Objects that have `web_search_requests`."""

# Other layouts, which the meters read where they arise:
#
# | Who        | What                                                        | Source                        |
# |------------|-------------------------------------------------------------|-------------------------------|
# | Gemini     | Thinking is in `total_tokens` alone.                        | Observed.                     |
# | Groq       | A stream's usage is in `x_groq.usage`.                      | Observed.                     |
# | Groq       | `usage_breakdown.models` has each model of a compound one.  | Observed.                     |
# | Moonshot   | A stream's usage is in `choices[0].usage`.                  | Assumed.                      |
# | OpenAI     | `tool_usage` has the billable searches, and image tokens.   | The openai SDK, `ToolUsage`.  |
# | OpenRouter | `cost` is the charge. With `is_byok` it is only the fee,    | openrouter.ai/docs/use-cases/ |
# |            | and `cost_details.upstream_inference_cost` is the rest.     | usage-accounting; observed.   |
# | OpenAI     | `cached_tokens_details` splits the cached tokens by medium. | genai-prices, for Realtime.   |
# | OpenRouter | The details of both sides may have `video_tokens`.          | Assumed.                      |
# | Perplexity | `reasoning_tokens`, `citation_tokens` and                   | genai-prices' reader of it.   |
# |            | `num_search_queries` are beside the output.                 |                               |
# | Perplexity | `cost.total_cost` is the charge.                            | Assumed.                      |
# | xAI        | `cost_in_usd_ticks` is the charge.                          | As its clients read it.       |

TICKS_PER_DOLLAR = 10**10
"""The unit of xAI's `cost_in_usd_ticks`."""

UNBILLED_SEARCH_ACTIONS = ("open_page", "find_in_page", "find")
"""The actions of a `web_search_call` that are no search. Source: the openai SDK, `ToolUsage`."""

DEFAULT_IMAGE_MODEL = "gpt-image-2.6-sunburst"
"""The model of an `image_generation` tool that names none. Source: the openai SDK, `ImageGeneration`."""

BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
"""The categories in which Anthropic bills a refusal that comes before any output.

Source: platform.claude.com/docs/en/build-with-claude/refusals-and-fallback/pricing.
"""

GEO_SURCHARGES = MappingProxyType({"us": Decimal("1.1")})
"""What Anthropic's `inference_geo` multiplies the rates of tokens by.

Source: Anthropic's pricing page, "Data residency pricing".
"""

LONG_CACHE_WRITE = Decimal(2)
"""OpenAI's 12-hour cache write, as a multiple of the input rate.

Source: the catalogue's note on gpt-6.3-astra, which says that it leaves this rate out.
"""

REGIONAL_OPENAI = re.compile(r"https://(us|eu|ae)\.api\.openai\.com")
REGIONAL_SURCHARGE = Decimal("1.1")
FIRST_SURCHARGED_GPT = (5, 4)
"""OpenAI's regional hosts charge more for the models since this one.

Source: github.com/BerriAI/litellm/pull/31136, which cites OpenAI's pricing page. It is assumed for `ae`.
"""
