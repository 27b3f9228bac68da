"""Finds a model's family and version in its name, however a cloud or a router spells it."""

import re
from typing import NamedTuple

Version = tuple[int, int]
NEWEST: Version = (999, 0)
"""The version of a name that has none, such as `claude-opus-latest`."""

_CLAUDE_LINE = re.compile(r"opus|sonnet|haiku|fable|mythos")
_GPT_LINE = re.compile(r"(?<![a-z])(?:pro|chat|codex|astra|sol|terra|luna)(?![a-z])")
_CLAUDE_VERSION = re.compile(r"(?<!\d)(\d{1,2})(?:[.-](\d{1,2}))?(?!\d)")
_GPT = re.compile(r"gpt-?(\d)(?:[.-](\d{1,2})(?!\d))?")
_O_SERIES = re.compile(r"(?<![a-z0-9])o([1-9])(?![a-z0-9])")
_OTHER_FAMILIES = re.compile(
    r"gpt-oss|gemini|gemma|deepseek|qwen|llama|glm|kimi|minimax|grok|(?:mi[sx]|mini|magi|code|dev|pix)s?tral"
)


class ModelName(NamedTuple):
    """`us.anthropic.claude-opus-4-6-v1` is of the family `claude`, the line `opus` and the version 4.6."""

    family: str
    line: str = ""
    version: Version = NEWEST


def parse_model_name(name: str) -> ModelName | None:
    """Returns None if the name is of no known family, as a deployment's may be."""
    name = name.lower().replace("_", "-").rpartition("/")[2]
    other = _OTHER_FAMILIES.search(name)
    if other:  # First, since an open model may be named after the one that it learned from.
        return ModelName("mistral" if other[0].endswith("tral") else other[0])
    if "claude" in name:
        rest = name.partition("claude")[2]
        return ModelName("claude", _line(_CLAUDE_LINE, rest), _version(_CLAUDE_VERSION.search(rest)))
    gpt = _GPT.search(name)
    if gpt:
        return ModelName("gpt", _line(_GPT_LINE, name[gpt.end() :]), _version(gpt))
    o_series = _O_SERIES.search(name)
    if o_series:
        return ModelName("o", "", (int(o_series[1]), 0))
    return None


def _line(lines: re.Pattern[str], name: str) -> str:
    found = lines.search(name)
    return found[0] if found else ""


def _version(found: re.Match[str] | None) -> Version:
    return (int(found[1]), int(found[2] or 0)) if found else NEWEST
