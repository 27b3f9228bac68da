"""Guardrails on one tool call and on its result. Each returns why a person must approve, or nothing."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from middleware.context import Context, ToolCall
from middleware.guardrails.json_text import is_json, parse
from middleware.guardrails.model_calls import NO_PAUSE
from middleware.guardrails.text_locator import Texts, texts_in, with_edits
from middleware.guardrails.verdict import Edit, Subject, edited
from middleware.messages import plain
from middleware.tools import is_content, text_of_result

if TYPE_CHECKING:
    from middleware.guardrails.guardrail import Guardrail

_NOT_TEXT = ("type", "mimeType", "data", "blob", "annotations")


def joined(*requests: str) -> str:
    """An approver decides once, and so must see every reason."""
    return " ".join(dict.fromkeys(filter(None, requests)))


async def check_call(guardrails: Iterable["Guardrail"], call: ToolCall, can_pause: bool) -> str:
    requests = []
    for guardrail in (each for each in guardrails if "tool_call" in each.points):
        subject = Subject(text_of_result(call.arguments), "assistant", "tool_call", call.tool)
        (text,), held = await check_texts(guardrail, call, "tool_call", [subject], can_pause)
        if text is not subject.text:
            call.arguments = msgspec.json.decode(plain(text))
        requests.append(held)
    return joined(*requests)


async def check_result(
    guardrails: Iterable["Guardrail"], call: ToolCall, result: Any, can_pause: bool
) -> tuple[Any, str]:
    """A hosted call's result is the model's next input, so guardrails on input see it here too."""
    request = ""
    for guardrail in guardrails:
        if "tool_result" not in guardrail.points and not ("input" in guardrail.points and call.turn):
            continue
        point = "tool_result" if "tool_result" in guardrail.points else "input"
        document, walk = text_of_result(result), partial(_walk_content, call.tool)
        as_content = is_content(call, result)
        whole = [Subject(document, "tool", "tool_result", call.tool)]
        subjects = texts_in(document, walk).subjects if as_content else whole
        if not all(guardrail.covers(point, subject) for subject in subjects):
            continue
        texts, held = await check_texts(guardrail, call, "tool_result", subjects, can_pause)
        changed = {at: text for at, text in enumerate(texts) if text is not subjects[at].text}
        call.run.altered |= bool(changed)
        if changed and as_content:
            edits = {at: [Edit(0, len(subjects[at].text), text)] for at, text in changed.items()}
            try:
                result = parse(with_edits(document, walk, edits))
            except ValueError:
                raise guardrail.reviewer.block(
                    call, "tool_result", "its rewrite of structured content is not JSON"
                ) from None
        elif changed:
            result = parse(texts[0]) if isinstance(result, dict | list) and is_json(texts[0]) else texts[0]
        request = joined(request, held)
    return result, request


async def check_texts(
    guardrail: "Guardrail", ctx: Context, point: str, subjects: list[Subject], can_pause: bool
) -> tuple[list[str], str]:
    reviewer = guardrail.reviewer
    ruling = await reviewer.review(ctx, point, subjects)
    if ruling.held and not can_pause:
        raise reviewer.block_for_want_of_a_pause(ctx, point, ruling, NO_PAUSE)
    texts = [
        edited(each.text, ruling.edits[at]) if at in ruling.edits else each.text
        for at, each in enumerate(subjects)
    ]
    return texts, reviewer.request_for_approval(point, ruling) if ruling.held else ""


def _walk_content(tool: str, texts: Texts, node: Any) -> None:
    if isinstance(node, str):
        texts.add(node, "tool", "tool_result", tool)
    for inner in node if isinstance(node, list) else ():
        _walk_content(tool, texts, inner)
    for name, inner in node.items() if isinstance(node, dict) else ():
        if name in ("structuredContent", "_meta") and inner is not None:
            texts.add(inner, "tool", "tool_result", tool)
        elif name not in _NOT_TEXT:
            _walk_content(tool, texts, inner)
