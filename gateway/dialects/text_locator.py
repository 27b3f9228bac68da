"""Where the texts are in each dialect's requests, replies and events, for guardrails.

Within a conversation, every string is a text unless it is known not to be. So a kind of block that is
newer than this file is checked too.
"""

from typing import Any

from gateway.dialects import sse
from middleware.guardrails.text_locator import Channel, TextLocator, Texts, Walk, every_string, to_bytes

_NOT_TEXT = frozenset(
    (
        *(
            "type",
            "role",
            "id",
            "call_id",
            "tool_call_id",
            "tool_use_id",
            "item_id",
            "name",
            "status",
            "phase",
        ),
        *("index", "model", "finish_reason", "native_finish_reason", "namespace", "server_label", "caller"),
        *(
            "cache_control",
            "detail",
            "media_type",
            "format",
            "file_id",
            "container_id",
            "approval_request_id",
        ),
        *("signature", "thought_signature", "fingerprint", "encrypted_content", "encrypted_index"),
        *("encrypted_stdout", "obfuscation", "file_data", "input_audio", "partial_image_b64", "embedding"),
    )
)
_BINARY_DATA = ("base64", "redacted_thinking", "reasoning.encrypted", "image", "audio")
_ARGUMENTS = frozenset(("arguments", "input", "action", "actions", "operation", "code", "queries", "command"))
_CHAT_CALLS = ("function", "custom", "function_call")
_REASONING = ("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks")
_NEED_A_LOOK = _ARGUMENTS | {
    *_CHAT_CALLS,
    *_REASONING,
    "data",
    "result",
    "tools",
    "logprobs",
    "audio",
    "variables",
}
_ROLES = {
    "developer": "system",
    "system": "system",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_PROMPT = {
    "system": "system",
    "instructions": "system",
    "messages": "user",
    "input": "user",
    "prompt": "user",
    "prediction": "user",
    "context_management": "system",
}
_SCHEMAS = ("tools", "functions", "response_format", "text", "output_config", "output_format")
_SHOWN_OF_A_SCHEMA = ("default", "examples", "input_examples", "enum", "const")
_REPLY = ("choices", "content", "output", "output_text", "data")


class _Walker:
    def __init__(self, texts: Texts, tools: dict[Any, str] | None = None) -> None:
        self._texts = texts
        self._tools = {} if tools is None else tools
        """Their names, by the ids of their calls."""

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
        """The rest of a tool's entry may have a credential that its provider needs."""
        for name, inner in node.items() if isinstance(node, dict) else enumerate(node):
            if name in _SHOWN_OF_A_SCHEMA:
                every_string(self._texts, inner, "system")
            elif isinstance(inner, dict | list):
                self.descriptions(inner)
            elif name == "description":
                self.walk(inner, "system")

    def _item(self, item: dict[str, Any], role: str, kind: str, tool: str, channel: Channel | None) -> None:
        sort, calls = item.get("type"), False
        # A tool's own data, unlike a block, can have any names.
        not_text = ("file_data",) if kind == "tool_result" and sort is None else _NOT_TEXT
        if kind != "tool_result":
            if "role" in item:
                role = _ROLES.get(str(item["role"]), "user")
            sort = sort if isinstance(sort, str) else ""
            if role == "tool" or sort.endswith(("_output", "tool_result")):
                named = item.get("tool_call_id") or item.get("call_id") or item.get("tool_use_id")
                role, kind, tool = "tool", "tool_result", self._tools.get(str(named)) or _name(item)
            elif sort.endswith(("_call", "tool_use", "approval_request")) or sort == "program":
                role, calls = "assistant", True
                self._call(item, item, sort)
            elif sort in ("thinking", "reasoning"):
                role, kind = "assistant", "reasoning"
        for name, inner in item.items():
            if name in not_text or not inner or (name.endswith("url") and _is_data_url(inner)):
                continue
            within = None if channel is None else (*channel, name)
            if name not in _NEED_A_LOOK:
                self.walk(inner, role, kind, tool, within)
            elif kind != "tool_result" and name in _CHAT_CALLS and isinstance(inner, dict):
                self._call(item, inner, "")
            elif name == "tools" and kind != "tool_result" and isinstance(inner, list):
                self.descriptions(inner)
            elif name == "variables" and isinstance(inner, dict):
                self.walk(list(inner.values()), role, kind, tool, within)
            elif name in ("logprobs", "audio") and role == "assistant":
                self._texts.repeated = True
                self.walk(
                    inner.get("transcript") if isinstance(inner, dict) else None, role, kind, tool, within
                )
            elif not (calls and name in _ARGUMENTS) and not _is_binary(sort, name):
                self.walk(
                    inner, role, "reasoning" if name in _REASONING and kind == "text" else kind, tool, within
                )

    def _call(self, item: dict[str, Any], body: dict[str, Any], sort: str) -> None:
        tool = self._tools[str(item.get("call_id") or item.get("id"))] = _name(body) or sort.removesuffix(
            "_call"
        )
        for node in [inner for name, inner in body.items() if name in _ARGUMENTS and inner is not None] or [
            None
        ]:
            self._texts.add(node, "assistant", "tool_call", tool)


class _DialectWording(TextLocator):
    filler = b": checking\n\n"

    def request(self, texts: Texts, body: Any) -> None:
        walker = _Walker(texts)
        for name, node in body.items():
            if role := _PROMPT.get(name.casefold()):
                walker.walk(node, role)
            elif name.casefold() in _SCHEMAS and isinstance(node, dict | list):
                walker.descriptions(node)
        texts.repeated = False  # a provider doesn't show a model its old log probabilities

    def reply(self, texts: Texts, body: Any) -> None:
        for name in _REPLY if isinstance(body, dict) else ():
            _Walker(texts).walk(body.get(name), "assistant")

    def document_of(self, event: bytes) -> str | None:
        data = sse.parse(event)[1]
        return data.decode(errors="replace") if data.startswith(b"{") else None

    def event_with(self, event: bytes, document: str) -> bytes:
        (name, data), new = sse.parse(event), to_bytes(document)
        if event.count(data) == 1:
            return event.replace(data, new)
        return b"%bdata: %b\n\n" % (b"event: %b\n" % name if name else b"", new.replace(b"\n", b" "))


class _Chat(_DialectWording):
    def stream(self) -> Walk:
        latest_ids: dict[Channel, str] = {}

        def walk(texts: Texts, chunk: Any) -> None:
            walker, texts.failed = _Walker(texts), bool(chunk.get("error"))
            for choice in _objects(chunk.get("choices")):
                at, delta = str(choice.get("index") or 0), _object(choice.get("delta"))
                walker.walk({name: choice.get(name) for name in ("message", "text", "logprobs")}, "assistant")
                for name, node in delta.items():
                    if name in ("tool_calls", "function_call"):
                        for call in (
                            _objects(node) if name == "tool_calls" else [{"function": node}] * bool(node)
                        ):
                            # Some servers number every call 0, and then only a new id tells of the next.
                            place, body = (
                                (at, "call", str(call.get("index"))),
                                _object(call.get("function") or call.get("custom")),
                            )
                            if call.get("id") and body.get("name"):
                                latest_ids[place] = str(call["id"])
                            piece = body.get("arguments", body.get("input"))
                            texts.add(
                                piece, "assistant", "tool_call", _name(body), (*place, latest_ids.get(place))
                            )
                    else:
                        walker.walk({name: node}, "assistant", channel=(at, name in _REASONING))
                if choice.get("finish_reason"):
                    texts.closed.append((at,))
                elif delta.get("content") or delta.get("tool_calls"):
                    texts.closed.append((at, True))

        return walk


class _Messages(_DialectWording):
    def stream(self) -> Walk:
        tools: dict[Any, str] = {}

        def walk(texts: Texts, event: Any) -> None:
            walker, at = _Walker(texts, tools), (str(event.get("index")),)
            block, delta = _object(event.get("content_block")), _object(event.get("delta"))
            texts.failed = event.get("type") == "error" or bool(event.get("error"))
            walker.walk(_object(event.get("message")).get("content"), "assistant")
            if str(block.get("type")).endswith("tool_use") and not block.get("input"):
                texts.add(None, "assistant", "tool_call", _name(block), (*at, "partial_json"))
            elif block.get("type") in ("text", "thinking"):
                walker.walk(block, "assistant", channel=at)
            else:
                walker.walk(block, "assistant")
            if event.get("type") == "content_block_delta":
                for name, node in delta.items():
                    kind = {"partial_json": "tool_call", "thinking": "reasoning"}.get(name, "text")
                    if name not in _NOT_TEXT:
                        walker.walk(
                            node, "assistant", kind, "", (*at, name) if isinstance(node, str) else None
                        )
            elif event.get("type") == "content_block_stop":
                texts.closed.append(at)

        return walk


class _Responses(_DialectWording):
    def stream(self) -> Walk:
        tools: dict[Any, str] = {}

        def walk(texts: Texts, event: Any) -> None:
            walker, at = _Walker(texts, tools), str(event.get("output_index"))
            subject, _, step = (sort := str(event.get("type"))).rpartition(".")
            texts.failed = sort in ("error", "response.failed") or bool(event.get("error"))
            texts.repeated = bool(event.get("logprobs")) or subject.startswith("response.audio")
            walker.walk(_object(event.get("response")).get("output"), "assistant")
            if item := _object(event.get("item")):
                tools[at] = _name(item) or str(item.get("type")).removesuffix("_call")
                if (
                    step == "done"
                    or not str(item.get("type")).endswith("_call")
                    or any(map(item.get, _ARGUMENTS))
                ):
                    walker.walk(item, "assistant")
            kind = (
                "reasoning"
                if "reasoning" in subject
                else "tool_call"
                if subject.endswith(tuple(_ARGUMENTS))
                else "text"
            )
            tool = tools.get(at, "") if kind == "tool_call" else ""
            if step == "delta" and subject != "response.audio":
                part = (str(event.get(name)) for name in ("content_index", "summary_index", "command_index"))
                walker.walk(event.get("delta"), "assistant", kind, tool, (at, subject, *part))
            elif step != "delta" and not texts.failed:
                rest = {
                    name: node for name, node in event.items() if name not in ("response", "item", "type")
                }
                walker.walk(rest, "assistant", kind, tool)
            if step == "done" and subject != "response.audio":
                texts.closed.append((at,))
            elif sort in ("response.completed", "response.incomplete"):
                texts.closed.append(())

        return walk


class _Embeddings(_DialectWording):
    def reply(self, texts: Texts, body: Any) -> None:
        pass


TEXT_LOCATORS: dict[str, TextLocator] = {
    "chat": _Chat(),
    "messages": _Messages(),
    "responses": _Responses(),
    "embeddings": _Embeddings(),
}


def _is_binary(sort: Any, name: str) -> bool:
    return (name == "data" and sort in _BINARY_DATA) or (name == "result" and sort == "image_generation_call")


def _is_data_url(node: Any) -> bool:
    return isinstance(node, str) and node.startswith("data:") and ";base64," in node[:100]


def _name(item: dict[str, Any]) -> str:
    return name if isinstance(name := item.get("name"), str) else ""


def _object(node: Any) -> dict[str, Any]:
    return node if isinstance(node, dict) else {}


def _objects(node: Any) -> list[dict[str, Any]]:
    return [each for each in node if isinstance(each, dict)] if isinstance(node, list) else []
