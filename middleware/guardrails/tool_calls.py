"""Guardrails on one tool call and on its result.

Each guardrail sees what those before it made of the text. A block raises `Blocked`. Otherwise each function
returns the reason why a person must approve, which is empty if nobody must. Unless `can_pause`, whatever
needs approval is blocked.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

import msgspec

from middleware.context import Context, ToolCall, is_mcp_content
from middleware.guardrails.json_text import is_json, parse
from middleware.guardrails.review import Reviewer
from middleware.guardrails.text_locator import Texts, texts_in, with_edits
from middleware.guardrails.verdict import Edit, Subject, edited
from middleware.messages import plain
from middleware.offload import DECODED, offload
from middleware.tools import text_of_result

# The members of an MCP result that hold no text, and those whose whole JSON is one text.
_NOT_TEXT = ("type", "mimeType", "data", "blob", "annotations")
_STRUCTURED = ("structuredContent", "_meta")


class HasReviewer(Protocol):
    """A `Guardrail`, as far as this module needs one."""

    @property
    def reviewer(self) -> Reviewer: ...


def join_reasons(*reasons: str) -> str:
    """The distinct reasons for an approval as one text: an approver decides once, and must see them all."""
    distinct = dict.fromkeys(reason for reason in reasons if reason)
    return " ".join(distinct)


async def check_call(guardrails: Iterable[HasReviewer], call: ToolCall, can_pause: bool) -> str:
    """Check a call's arguments, replacing them if they are rewritten. Returns the reason for approval."""
    reasons = []
    for guardrail in guardrails:
        if "tool_call" not in guardrail.reviewer.points:
            continue
        subject = Subject(text_of_result(call.arguments), role="assistant", kind="tool_call", tool=call.tool)
        (text,), reason = await check_texts(guardrail, call, "tool_call", [subject], can_pause)
        if text is not subject.text:
            call.arguments = msgspec.json.decode(plain(text))
        reasons.append(reason)
    return join_reasons(*reasons)


async def check_result(
    guardrails: Iterable[HasReviewer], call: ToolCall, result: Any, can_pause: bool
) -> tuple[Any, str]:
    """Check a call's result. Returns it, perhaps rewritten, and the reason for approval."""
    all_reasons = ""
    for guardrail in guardrails:
        reviewer = guardrail.reviewer
        point = _point_for_a_result(reviewer, call)
        if point is None:
            continue
        document = text_of_result(result)
        is_content = is_mcp_content(call, result)
        if is_content:
            subjects = await offload(call.team, DECODED * len(document), _content_texts, document, call.tool)
        else:
            subjects = [Subject(document, role="tool", kind="tool_result", tool=call.tool)]
        if not all(reviewer.covers(point, subject) for subject in subjects):
            continue
        texts, reason = await check_texts(guardrail, call, "tool_result", subjects, can_pause)
        edits = _replacements(subjects, texts)
        if edits:
            call.run.altered = True
            if is_content:
                result = await _rewritten_content(reviewer, call, document, edits)
            else:
                result = await _rewritten_result(call, result, texts[0])
        all_reasons = join_reasons(all_reasons, reason)
    return result, all_reasons


async def check_texts(
    guardrail: HasReviewer, ctx: Context, point: str, subjects: list[Subject], can_pause: bool
) -> tuple[list[str], str]:
    """Check the subjects. Returns the text of each, and the reason for approval.

    A text that was not rewritten is the subject's own object, so `is` tells which were.
    """
    reviewer = guardrail.reviewer
    ruling = await reviewer.review(ctx, point, subjects)
    reason = ""
    if ruling.held:
        if not can_pause:
            raise reviewer.block_unapproved(ctx, point, ruling)
        reason = reviewer.approval_reason(point, ruling.held[0])
    texts = [subject.text for subject in subjects]
    for index, edits in ruling.edits.items():
        texts[index] = edited(texts[index], edits)
    return texts, reason


def _point_for_a_result(reviewer: Reviewer, call: ToolCall) -> str | None:
    """Which of the guardrail's points makes it see this call's result, if any does."""
    if "tool_result" in reviewer.points:
        return "tool_result"
    if "input" in reviewer.points and call.turn is not None:
        return "input"  # a hosted call's result is the model's next input
    return None


def _replacements(subjects: list[Subject], texts: list[str]) -> dict[int, list[Edit]]:
    """For the index of each subject that was rewritten, the edit that replaces its whole text."""
    edits = {}
    for index, subject in enumerate(subjects):
        if texts[index] is not subject.text:
            edits[index] = [Edit(0, len(subject.text), texts[index])]
    return edits


async def _rewritten_result(call: ToolCall, result: Any, text: str) -> Any:
    """A result that was structured stays so, if its new text is still JSON."""
    if isinstance(result, dict | list):
        return await offload(call.team, DECODED * len(text), _parsed_if_json, text)
    return text


def _parsed_if_json(text: str) -> Any:
    return parse(text) if is_json(text) else text


async def _rewritten_content(
    reviewer: Reviewer, call: ToolCall, document: str, edits: dict[int, list[Edit]]
) -> Any:
    """An MCP result with its texts edited, and the rest of its form kept."""
    try:
        return await offload(call.team, DECODED * len(document), _edited_content, document, call.tool, edits)
    except ValueError:
        raise reviewer.block(call, "tool_result", "its rewrite of structured content is not JSON") from None


def _content_texts(document: str, tool: str) -> list[Subject]:
    return texts_in(document, partial(_walk_content, tool)).subjects


def _edited_content(document: str, tool: str, edits: dict[int, list[Edit]]) -> Any:
    return parse(with_edits(document, partial(_walk_content, tool), edits))


def _walk_content(tool: str, texts: Texts, node: Any) -> None:
    """Find the texts of an MCP result. Every string is one, unless its member is known not to be."""
    if isinstance(node, str):
        texts.add(node, "tool", "tool_result", tool)
    elif isinstance(node, list):
        for item in node:
            _walk_content(tool, texts, item)
    elif isinstance(node, dict):
        for name, value in node.items():
            if name in _STRUCTURED and value is not None:
                texts.add(value, "tool", "tool_result", tool)
            elif name not in _NOT_TEXT:
                _walk_content(tool, texts, value)
