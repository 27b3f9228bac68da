"""Reads a Messages request into a `Prompt`."""

import hashlib
from typing import Any

from gateway.dialects.common.json_values import Json, as_text, content_blocks, require_text
from gateway.dialects.common.prompt import Prompt
from gateway.dialects.common.request_reader import NOT_DIALOGUE, RequestReader, Role, tool_result
from gateway.dialects.common.toolset import ClientTool, is_closed
from middleware import Request
from middleware.messages import Image, Part, Text, ToolUse

_KNOWN_FIELDS = (
    *("model", "messages", "system", "stream", "max_tokens", "stop_sequences", "temperature", "top_p"),
    *("tools", "tool_choice", "thinking", "output_config", "output_format", "metadata"),
)
_REFUSED_FIELDS = ("container", "thread", "mcp_servers", "compaction", "resumption", "inference_geo")
_BLOCK_FIELDS = (
    *("type", "text", "source", "id", "name", "input", "caller", "tool_use_id", "content", "is_error"),
    *("thinking", "signature", "data", "tool_name", "parsed_output"),
)
_TOOL_FIELDS = ("type", "name", "description", "input_schema", "strict", "cache_control")
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_MAX_LOW_BUDGET = 2_048
_MAX_MEDIUM_BUDGET = 16_384
_BILLING_HEADER = "x-anthropic-billing-header"
"""It begins Claude Code's first system block, and is for Anthropic's API, not for a model."""
_MAX_USER_LENGTH = 64


class MessagesRequestReader(RequestReader):
    """Each message becomes one of the prompt's, or two if it has results."""

    @staticmethod
    def end_user(request: Request) -> str:
        return str(request.get("metadata", {}, dict[str, Any]).get("user_id") or "")

    def read(self, body: Json) -> Prompt:
        self._prompt.allows_prefill = True
        self._refuse_fields(body, _REFUSED_FIELDS)
        self._losses.drop_others(body, _KNOWN_FIELDS)
        self._read_settings(body)
        self._read_output_config(body)
        self._read_thinking(body.get("thinking"))
        for tool in body.get("tools") or ():
            self._read_tool(tool)
        self._read_tool_choice(body.get("tool_choice"))
        self._read_system(body.get("system"))
        for message in body["messages"]:
            self._read_message(message)
        return self._prompt

    def _read_settings(self, body: Json) -> None:
        self._prompt.stop = body.get("stop_sequences") or []
        self._prompt.stop_given_as = "stop_sequences"
        self._add_hint("temperature", body.get("temperature"))
        self._add_hint("top_p", body.get("top_p"))
        user = (body.get("metadata") or {}).get("user_id")
        if user:
            if len(user) > _MAX_USER_LENGTH:
                user = hashlib.sha256(user.encode()).hexdigest()
            self._add_hint("user", user, "metadata.user_id")

    def _read_output_config(self, body: Json) -> None:
        config = body.get("output_config") or {}
        self._losses.drop_others(config, ("effort", "format"), "output_config.")
        self._prompt.effort = config.get("effort") or ""
        form = config.get("format") or body.get("output_format")
        if form:
            self._prompt.output_format = {
                "type": "json_schema",
                "name": "response",
                "schema": form["schema"],
                "strict": self._can_be_strict(form["schema"], "output_config.format.strict"),
            }

    def _read_thinking(self, thinking: Any) -> None:
        prompt = self._prompt
        if not thinking or not thinking["type"]:
            return
        if thinking["type"] == "disabled":
            # An effort of `none` is refused by models that can't reason, and by those that must.
            self._losses.drop("thinking")
            return
        prompt.shows_reasoning = True
        if prompt.effort:
            return
        if "budget_tokens" in thinking:
            prompt.effort = _effort_of(thinking["budget_tokens"])
        else:
            self._add_hint("thinking", thinking)

    def _read_tool(self, tool: Json) -> None:
        kind = tool.get("type") or "custom"
        if kind == "custom":
            schema = tool["input_schema"]
            strict = tool.get("strict") and self._can_be_strict(schema, "tools.strict")
            client_tool = ClientTool(require_text(tool["name"]))
            self._prompt.tools.add(client_tool, tool.get("description"), schema, strict)
            self._losses.drop_others(tool, _TOOL_FIELDS, "tools.")
            if tool.get("cache_control"):  # It is named once, wherever it stands.
                self._losses.drop("cache_control")
        elif kind.startswith("tool_search_tool"):  # Every tool is loaded anyway.
            self._losses.drop("tools.tool_search")
        else:
            self._losses.refuse(kind, "a tool of the type ")

    def _read_tool_choice(self, choice: Any) -> None:
        if not choice:
            return
        prompt = self._prompt
        prompt.tool_choice = _TOOL_CHOICES[choice["type"]]
        if choice["type"] == "tool":
            prompt.forced_tool = prompt.tools.name_of(choice["name"])
        if choice.get("disable_parallel_tool_use"):
            prompt.parallel_calls = False

    def _can_be_strict(self, schema: Json, given_as: str) -> bool:
        """Whether a schema fits OpenAI's strict mode. If not, its strictness is dropped."""
        if is_closed(schema):
            return True
        self._losses.drop(given_as)
        return False

    def _read_system(self, content: Any) -> None:
        texts = [require_text(getattr(part, "text", None)) for part in self._content(content)]
        if texts and texts[0].startswith(f"{_BILLING_HEADER}:"):
            self._losses.drop(_BILLING_HEADER)
            texts[0] = texts[0].partition("\n")[2]
        self._add_system(texts)

    def _read_message(self, message: Json) -> None:
        role = message["role"]
        if role == "system":
            self._read_system(message.get("content"))
        elif role in ("user", "assistant"):
            self._read_turn(role, message["content"])
        else:
            self._refuse_role(role)
        if len(message) > 2:  # Most have only a role and content.
            self._losses.drop_others(message, ("role", "content"), "messages.")

    def _read_turn(self, role: Role, content: Any) -> None:
        """Results stand in a user's message here, and become a `tool` message that goes before it."""
        if isinstance(content, str):
            self._add_message(role, [Text(content)])
            return
        said: list[Part] = []
        results: list[Part] = []
        for block in content:
            if self._dialogue_only and block["type"] in NOT_DIALOGUE:
                continue
            if block["type"] == "tool_result":
                results += self._parts(block)
            else:
                said += self._parts(block)
        self._add_message("tool", results)
        self._add_message(role, said)

    def _content(self, content: Any) -> list[Part]:
        parts: list[Part] = []
        for block in content_blocks(content):
            parts += self._parts(block)
        return parts

    def _parts(self, block: Json) -> list[Part]:
        if len(block) > 2:  # Most have only a type and a text.
            self._losses.drop_others(block, _BLOCK_FIELDS)
        tools = self._prompt.tools
        match block["type"]:
            case "text":
                return [Text(require_text(block["text"]))]
            case "tool_use":
                call_id = require_text(block["id"])
                return [ToolUse(call_id, tools.name_of(block["name"]), as_text(block["input"]))]
            case "tool_result":
                content = self._content(block.get("content"))
                return tool_result(block["tool_use_id"], content, bool(block.get("is_error")))
            case "tool_reference":
                return [Text(f"The tool {tools.name_of(block['tool_name'])} can be called now.")]
            case "thinking" | "redacted_thinking":
                return self._reasoning(
                    block.get("thinking") or "", block.get("signature"), "messages.thinking"
                )
            case "image":
                return self._image(block["source"])
            case kind:
                self._losses.refuse_content(kind, "a block of the type ")
                return []

    def _image(self, source: Json) -> list[Part]:
        if source["type"] == "base64":
            return [Image(f"data:{source['media_type']};base64,{source['data']}")]
        if source["type"] == "url":
            return [Image(require_text(source["url"]))]
        self._losses.refuse_content("file_id", "an image by its ")
        return []


def _effort_of(budget_tokens: int) -> str:
    if budget_tokens <= _MAX_LOW_BUDGET:
        return "low"
    if budget_tokens <= _MAX_MEDIUM_BUDGET:
        return "medium"
    return "high"
