"""Asks a model for thinking in the way that it takes, and keeps from it the blocks that it would refuse."""

import re
from collections.abc import Callable, MutableMapping

import msgspec

from gateway.dialects.common.cache_marks import split_list
from gateway.dialects.common.json_values import SHAPE_ERRORS, Json, decode, encode
from gateway.dialects.common.prompt import Prompt
from gateway.dialects.profiles.profile import Profile
from middleware import Request
from middleware.messages import Message, Reasoning

_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_BUDGETS = {"minimal": 1_024, "low": 2_048, "medium": 8_192, "high": 16_384, "xhigh": 32_768, "max": 32_768}
_MIN_BUDGET = 1_024
_find_thinking = re.compile(rb'thinking"').search
_thinking_blocks = re.compile(rb'"type"\s*:\s*"thinking"').findall
_signatures = re.compile(rb'"signature"\s*:\s*"[^"]').findall


def thinking_for(prompt: Prompt, profile: Profile, max_tokens: int) -> Json | None:
    """Returns the field `thinking` for the prompt's effort."""
    if profile.thinking == "never":
        return None
    if prompt.effort == "none":
        return {"type": profile.thinking_off} if profile.nearest_effort("none") == "none" else None
    if not prompt.effort and not prompt.shows_reasoning:
        return None
    if prompt.tool_choice == "required":  # A model that is made to call a tool can't think first.
        return None
    if profile.thinking == "budget":
        budget = min(_BUDGETS.get(prompt.effort, _BUDGETS["medium"]), max_tokens // 2)
        if budget < _MIN_BUDGET or _turn_began_without_thinking(prompt):
            return None
        return {"type": "enabled", "budget_tokens": budget}
    if prompt.shows_reasoning:
        return {"type": "adaptive", "display": "summarized"}
    return {"type": "adaptive"}


def _turn_began_without_thinking(prompt: Prompt) -> bool:
    """Thinking with a budget can't be turned on between a call and the answer that follows from it."""
    first_reply = None
    for message in reversed(prompt.history):
        if isinstance(message, Message) and message.role == "user":
            break
        if isinstance(message, Message) and message.role == "assistant":
            first_reply = message
    if first_reply is None or not first_reply.calls:
        return False
    return not any(isinstance(part, Reasoning) for part in first_reply.parts)


def with_thinking_as_taken(request: Request, profile: Profile, headers: MutableMapping[str, str]) -> Request:
    """Sees to it that no thinking block fails a request that the gateway wrote.

    A client that compacts, or an agent whose tools change, alters what stands before its thinking blocks.
    Only the provider knows which blocks that spoils, so it is asked to drop them.
    """
    if profile.signed_thinking:
        request = without_unsigned_thinking(request) or request
    if profile.stale_thinking == "keep":
        return request
    thinking = request.get("thinking", {"type": "adaptive"}, Json)  # That is such a model's default.
    if profile.stale_thinking == "strip" or thinking.get("type") != "adaptive":  # No other type can ask.
        return _without_blocks(request, _is_thinking) or request
    thinking.setdefault("block_binding", {"prefix_mismatch_behavior": "drop_block"})
    betas = headers.get("anthropic-beta", "")
    if _BINDING_BETA not in betas:
        headers["anthropic-beta"] = f"{betas},{_BINDING_BETA}" if betas else _BINDING_BETA
    return request.replace(thinking=thinking)


def without_unsigned_thinking(request: Request) -> Request | None:
    """Takes out the thinking that another vendor's model wrote. Returns None if there is none."""
    blocks = len(_thinking_blocks(request.body))
    if not blocks or blocks == len(_signatures(request.body)):
        return None
    return _without_blocks(request, _is_unsigned)


def _is_thinking(block: Json) -> bool:
    return block.get("type") in ("thinking", "redacted_thinking")


def _is_unsigned(block: Json) -> bool:
    return block.get("type") == "thinking" and not block.get("signature")


def _without_blocks(request: Request, must_go: Callable[[Json], bool]) -> Request | None:
    """The other messages keep their bytes, and one that is left empty goes too. None if nothing changes."""
    kept = []
    changed = False
    try:
        for raw in split_list(request.raw("messages") or b"[]"):
            message = decode(bytes(raw)) if _find_thinking(raw) else {}
            content = message.get("content")
            if not isinstance(content, list) or not any(map(must_go, content)):
                kept.append(raw)
                continue
            changed = True
            blocks = [block for block in content if not must_go(block)]
            if blocks:
                kept.append(msgspec.Raw(encode(message | {"content": blocks})))
    except SHAPE_ERRORS:  # The provider will say what is wrong with it.
        return None
    return request.replace(messages=kept) if changed else None
