"""Compacts a Responses client's history with a model that has no such feature.

A `compaction_trigger` becomes a request for a summary, and the reply becomes the one `compaction` item
that the client waits for. The summary stands in it in the clear. Clients keep it, so that is a stored format.
"""

from typing import Any

from gateway.dialects.common.json_values import PARAGRAPH, Json

SUMMARY_MARK = "SCALLION_SEALED_REASONING_VERSION_1.summary.0."
"""It begins as a reasoning envelope does, so that the search for those finds it too."""
REQUEST_FOR_A_SUMMARY = (
    "This conversation is about to be replaced by a summary, from which you will carry on. Write that "
    "summary now, and call no tool. Keep what was asked for, what has been done and decided, what is "
    "still to do, and every name, path and value that the rest of the work needs."
)


def asks_for_compaction(body: Json) -> bool:
    items = body.get("input")
    last = items[-1] if isinstance(items, list) and items else None
    return isinstance(last, dict) and last.get("type") == "compaction_trigger"


def with_trigger(body: Json) -> Json:
    """Returns a request to `/responses/compact` as one to `/responses` that asks for the same."""
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    return body | {"input": [*items, {"type": "compaction_trigger"}]}


def summary_in(encrypted_content: Any) -> str | None:
    """Returns the summary in a `compaction` item that the gateway made, as a model is told it."""
    if not isinstance(encrypted_content, str) or not encrypted_content.startswith(SUMMARY_MARK):
        return None
    return introduced(encrypted_content.removeprefix(SUMMARY_MARK))


def introduced(summary: str) -> str:
    return f"A summary of the conversation so far:{PARAGRAPH}{summary}"
