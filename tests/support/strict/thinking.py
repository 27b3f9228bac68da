"""Claude's signatures, which bind a thinking block to the system text, tools and messages before it.

Source: platform.claude.com/docs/build-with-claude/preserved-thinking. Assumed: that cache marks don't count,
and that a string is the same as one text block. Earlier thinking is not part of what is signed.
"""

import hashlib
import json

from tests.support.strict.shapes import require

BINDING_BETA = "thinking-binding-controls-2026-08-01"
THINKING = ("thinking", "redacted_thinking")
_MARK = "signed"


def signed_thinking(body, text="Let me think."):
    """The thinking block with which Claude would open its reply to the request `body`."""
    signature = f"{_MARK}.{_digest(text)}.{_prefix(body, len(body['messages']))}"
    return {"type": "thinking", "thinking": text, "signature": signature}


def check_thinking(body, *, bound, own_signatures):
    """With `own_signatures`, a signature that `signed_thinking` didn't make is another vendor's."""
    binding = (body.get("thinking") or {}).get("block_binding") or {}
    drops = binding.get("prefix_mismatch_behavior") == "drop_block"
    for n, message in enumerate(body["messages"]):
        for place, block in enumerate(blocks(message["content"])):
            if block["type"] != "thinking":
                continue
            invalid = f"messages.{n}.content.{place}: Invalid `signature` in `thinking` block"
            mark, *signed = block["signature"].split(".")
            if mark != _MARK:
                require(block["signature"] and not own_signatures, invalid)
                continue
            require(len(signed) == 2 and signed[0] == _digest(block["thinking"]), invalid)
            require(
                not bound or drops or signed[1] == _prefix(body, n),
                f"{invalid}. The block is bound to a different conversation. Remove the block, or set "
                '`thinking.block_binding.prefix_mismatch_behavior` to "drop_block".',
            )


def blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _prefix(body, count):
    said = [
        (message["role"], _unmarked(block))
        for message in body["messages"][:count]
        for block in blocks(message["content"])
        if block["type"] not in THINKING
    ]
    tools = [_unmarked(tool) for tool in body.get("tools", ()) if not tool.get("defer_loading")]
    return _digest([[_unmarked(block) for block in blocks(body.get("system"))], tools, said])


def _unmarked(block):
    kept = {name: each for name, each in block.items() if name != "cache_control"}
    if block.get("type") == "tool_result":
        kept["content"] = [_unmarked(each) for each in blocks(block.get("content"))]
    return kept


def _digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
