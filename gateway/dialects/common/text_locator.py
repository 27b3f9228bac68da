"""Finds the texts in requests and replies, for guardrails. Each dialect adds the walk of its events.

Within a conversation, every string is a text unless it is known not to be. So a kind of block that is
newer than this file is checked too. That is why it stands apart from the readers, which take only what
they know.
"""

from typing import Any

from gateway.dialects.common import sse
from gateway.dialects.common.stand_ins import is_plaintext
from middleware.guardrails.text_locator import Channel, TextLocator, Texts, every_string, to_bytes

NOT_TEXT = frozenset(
    (
        *("type", "role", "id", "call_id", "tool_call_id", "tool_use_id", "item_id", "name", "status"),
        *("phase", "index", "model", "finish_reason", "native_finish_reason", "namespace", "server_label"),
        *("caller", "cache_control", "detail", "media_type", "format", "file_id", "container_id"),
        *("approval_request_id", "signature", "thought_signature", "fingerprint", "encrypted_content"),
        *("encrypted_index", "encrypted_stdout", "obfuscation", "file_data", "input_audio"),
        *("partial_image_b64", "embedding"),
    )
)
ARGUMENT_FIELDS = frozenset(
    ("arguments", "input", "action", "actions", "operation", "code", "queries", "command")
)
REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks")
_CHAT_CALL_FIELDS = ("function", "custom", "function_call")
_SPECIAL_FIELDS = ARGUMENT_FIELDS.union(
    _CHAT_CALL_FIELDS, REASONING_FIELDS, ("data", "result", "tools", "logprobs", "audio", "variables")
)
_TYPES_WITH_BINARY_DATA = ("base64", "redacted_thinking", "reasoning.encrypted", "image", "audio")
_TYPES_THAT_MAY_BE_PLAIN = frozenset(
    ("encrypted_content", "compaction", "compaction_summary", "context_compaction")
)
"""Their `encrypted_content` reaches a model as text, through translation, unless it is really encrypted."""
_NOT_TEXT_IF_PLAIN = NOT_TEXT - {"encrypted_content"}
_ROLES = {
    "developer": "system",
    "system": "system",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_ROLE_OF_PROMPT_FIELD = {
    "system": "system",
    "instructions": "system",
    "messages": "user",
    "input": "user",
    "prompt": "user",
    "prediction": "user",
    "context_management": "system",
}
_SCHEMA_FIELDS = ("tools", "functions", "response_format", "text", "output_config", "output_format")
_SCHEMA_VALUES = ("default", "examples", "input_examples", "enum", "const")
_REPLY_FIELDS = ("choices", "content", "output", "output_text", "data")


class DialectTextLocator(TextLocator):
    """Walks every field of whole requests and replies. A subclass overrides `stream`, to walk its events."""

    filler = b": checking\n\n"

    def request(self, texts: Texts, body: Any) -> None:
        Walker(texts).walk(body, "user")

    def reply(self, texts: Texts, body: Any) -> None:
        Walker(texts).walk(body, "assistant")

    def document_of(self, event: bytes) -> str | None:
        _, data = sse.parse(event)
        return data.decode(errors="replace") if data.startswith(b"{") else None

    def event_with(self, event: bytes, document: str) -> bytes:
        name, old = sse.parse(event)
        new = to_bytes(document)
        if event.count(old) == 1:
            return event.replace(old, new)
        name_line = b"event: %b\n" % name if name else b""
        return b"%bdata: %b\n\n" % (name_line, new.replace(b"\n", b" "))


class KnownFieldsLocator(DialectTextLocator):
    """Walks only the top-level fields in which OpenAI's and Anthropic's dialects keep texts.

    A dialect with other names for those must not derive from it, or its texts would go unchecked.
    """

    walks_parts_apart = True

    def request(self, texts: Texts, body: Any) -> None:
        walker = Walker(texts)
        for name, node in body.items():
            field = name.casefold()
            if field in _ROLE_OF_PROMPT_FIELD:
                walker.walk(node, _ROLE_OF_PROMPT_FIELD[field])
            elif field in _SCHEMA_FIELDS and isinstance(node, dict | list):
                walker.descriptions(node)
        texts.repeated = False  # A provider doesn't show a model its old log probabilities.

    def reply(self, texts: Texts, body: Any) -> None:
        if isinstance(body, dict):
            for name in _REPLY_FIELDS:
                Walker(texts).walk(body.get(name), "assistant")


class Walker:
    """Adds the texts of a JSON value to `texts`, each with its role, its kind and its tool.

    `tools` has the names of tools by the ids of their calls, so that a result can be told whose it is.
    """

    def __init__(self, texts: Texts, tools: dict[Any, str] | None = None) -> None:
        self._texts = texts
        self._tools = {} if tools is None else tools

    def walk(
        self, node: Any, role: str, kind: str = "text", tool: str = "", channel: Channel | None = None
    ) -> None:
        if isinstance(node, str):
            if node:
                self._texts.add(node, role, kind, tool, channel)
        elif isinstance(node, dict):
            self._item(node, role, kind, tool, channel)
        elif isinstance(node, list):
            for inner in node:
                self.walk(inner, role, kind, tool, channel)

    def descriptions(self, node: Any) -> None:
        """Adds only what a schema tells the model: the rest of a tool's entry may have a credential."""
        members = node.items() if isinstance(node, dict) else enumerate(node)
        for name, inner in members:
            if name in _SCHEMA_VALUES:
                every_string(self._texts, inner, "system")
            elif isinstance(inner, dict | list):
                self.descriptions(inner)
            elif name == "description":
                self.walk(inner, "system")

    def _item(self, item: dict[str, Any], role: str, kind: str, tool: str, channel: Channel | None) -> None:
        """Works out what an object is, then walks its fields. It is one function for speed."""
        item_type = item.get("type")
        is_call = False
        # A tool's own data, unlike a block, can have any names.
        not_text = ("file_data",) if kind == "tool_result" and item_type is None else NOT_TEXT
        if kind != "tool_result":
            if "role" in item:
                role = _ROLES.get(str(item["role"]), "user")
            if not isinstance(item_type, str):
                item_type = ""
            if role == "tool" or item_type.endswith(("_output", "tool_result")):
                call_id = item.get("tool_call_id") or item.get("call_id") or item.get("tool_use_id")
                role = "tool"
                kind = "tool_result"
                tool = self._tools.get(str(call_id)) or name_in(item)
            elif item_type.endswith(("_call", "tool_use", "approval_request")) or item_type == "program":
                role = "assistant"
                is_call = True
                self._call(item, item, item_type)
            elif item_type in ("thinking", "reasoning"):
                role = "assistant"
                kind = "reasoning"
        if "encrypted_content" in item and _is_plain(item):
            not_text = _NOT_TEXT_IF_PLAIN

        for name, inner in item.items():
            if name in not_text or not inner or (name.endswith("url") and _is_data_url(inner)):
                continue
            within = None if channel is None else (*channel, name)
            if name not in _SPECIAL_FIELDS:
                self.walk(inner, role, kind, tool, within)
            elif name in _CHAT_CALL_FIELDS and kind != "tool_result" and isinstance(inner, dict):
                self._call(item, inner, "")
            elif name == "tools" and kind != "tool_result" and isinstance(inner, list):
                self.descriptions(inner)
            elif name == "variables" and isinstance(inner, dict):
                self.walk(list(inner.values()), role, kind, tool, within)
            elif name in ("logprobs", "audio") and role == "assistant":
                self._texts.repeated = True
                self.walk(as_object(inner).get("transcript"), role, kind, tool, within)
            elif name in REASONING_FIELDS and kind == "text":
                self.walk(inner, role, "reasoning", tool, within)
            elif not (is_call and name in ARGUMENT_FIELDS) and not _is_binary(item_type, name):
                self.walk(inner, role, kind, tool, within)

    def _call(self, item: dict[str, Any], body: dict[str, Any], item_type: str) -> None:
        """Adds a call's arguments. `item` has the call's id, and `body` its name and arguments."""
        tool = name_in(body) or item_type.removesuffix("_call")
        self._tools[str(item.get("call_id") or item.get("id"))] = tool
        arguments = [inner for name, inner in body.items() if name in ARGUMENT_FIELDS and inner is not None]
        if not arguments:
            self._texts.add(None, "assistant", "tool_call", tool)
        for node in arguments:
            self._texts.add(node, "assistant", "tool_call", tool)


def name_in(item: dict[str, Any]) -> str:
    """Returns the field `name`, or nothing if it is not a string."""
    name = item.get("name")
    return name if isinstance(name, str) else ""


def as_object(node: Any) -> dict[str, Any]:
    """Returns `node`, or an empty object if it is anything else."""
    return node if isinstance(node, dict) else {}


def objects_in(node: Any) -> list[dict[str, Any]]:
    """Returns the objects in `node`, if that is a list."""
    if not isinstance(node, list):
        return []
    return [item for item in node if isinstance(item, dict)]


def _is_plain(item: dict[str, Any]) -> bool:
    return str(item.get("type")) in _TYPES_THAT_MAY_BE_PLAIN and is_plaintext(item["encrypted_content"])


def _is_binary(item_type: Any, name: str) -> bool:
    if name == "data":
        return item_type in _TYPES_WITH_BINARY_DATA
    return name == "result" and item_type == "image_generation_call"


def _is_data_url(node: Any) -> bool:
    return isinstance(node, str) and node.startswith("data:") and ";base64," in node[:100]
