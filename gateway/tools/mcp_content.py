"""Puts an MCP server's names and results into the forms that models and callers take. It does no I/O."""

import hashlib
import re
from typing import Any

import msgspec
import pydantic

from middleware.tools import is_tool_name

_MAX_NAME = 64
_DIGEST_LENGTH = 6


def name_for_models(name: str) -> str:
    """Returns a name that every provider takes. MCP also allows dots, slashes and longer names."""
    if is_tool_name(name):
        return name
    # The digest keeps apart two names that differ only in what is replaced or cut off.
    suffix = "_" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:_DIGEST_LENGTH]
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return stem[: _MAX_NAME - len(suffix)] + suffix


def as_sent(model: pydantic.BaseModel, only: set[str] | None = None) -> dict[str, Any]:
    """Returns an object of the SDK's, or only some of its fields, as the JSON that the server sent."""
    return model.model_dump(mode="json", by_alias=True, exclude_none=True, include=only)


def result_text(result: Any) -> str:
    """Returns a tool's result as text for a model, with a note in place of each block that is not text."""
    if not result.content and result.structured_content is not None:
        return msgspec.json.encode(result.structured_content).decode()
    return "\n".join(_block_text(block) for block in result.content)


def _block_text(block: Any) -> str:
    if block.type == "resource_link":
        return f"[A link: {block.uri}]"
    if block.type == "text":
        return str(block.text)
    embedded = getattr(block, "resource", None)
    return getattr(embedded, "text", None) or f"[Left out: {block.type} content.]"
