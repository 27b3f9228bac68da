"""Reads a Responses request into a `Prompt`."""

from gateway.dialects.common.json_values import PARAGRAPH, Json, as_text, require_text
from gateway.dialects.common.openai.request_reader import HINTS, OpenAIRequestReader
from gateway.dialects.common.prompt import Prompt
from gateway.dialects.common.request_reader import tool_result
from gateway.dialects.common.toolset import ClientTool, as_arguments
from middleware.messages import Text, ToolResult, ToolUse

_KNOWN_FIELDS = (
    *("model", "input", "instructions", "stream", "max_output_tokens", "tools", "tool_choice"),
    *("parallel_tool_calls", "text", "reasoning", "store", "include", *HINTS),
)
_REFUSED_FIELDS = ("previous_response_id", "conversation", "prompt", "top_logprobs")
_ITEM_FIELDS = (
    *("type", "id", "status", "role", "content", "call_id", "name", "namespace", "arguments", "input"),
    *("output", "summary", "encrypted_content", "execution", "tools", "parsed_arguments"),
)
_TOOL_SEARCH = ClientTool("tool_search", kind="tool_search")


class ResponsesRequestReader(OpenAIRequestReader):
    """Each input item becomes one message of the prompt."""

    def read(self, body: Json) -> Prompt:
        self._refuse_fields(body, _REFUSED_FIELDS)
        self._read_include(body.get("include") or [])
        self._losses.drop_others(body, _KNOWN_FIELDS)
        self._read_shared_settings(body)
        self._read_text_settings(body.get("text") or {})
        self._read_reasoning_settings(body.get("reasoning") or {})
        self._read_tools(body.get("tools") or [])
        self._add_system([body.get("instructions") or ""])
        items = body["input"]
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        for item in items:
            self._read_item(item)
        self._read_tool_choice(body.get("tool_choice"))  # It may name a tool that an item has loaded.
        return self._prompt

    def _read_include(self, names: list[str]) -> None:
        for name in names:
            if name == "message.output_text.logprobs":
                self._losses.refuse(name)
            elif name != "reasoning.encrypted_content":
                self._losses.drop("include")

    def _read_text_settings(self, text: Json) -> None:
        self._read_format(text.get("format"))
        self._add_hint("verbosity", text.get("verbosity"), "text.verbosity")
        self._losses.drop_others(text, ("format", "verbosity"), "text.")

    def _read_reasoning_settings(self, reasoning: Json) -> None:
        self._prompt.effort = reasoning.get("effort") or ""
        self._prompt.shows_reasoning = bool(reasoning.get("summary"))
        self._add_hint("summary", reasoning.get("summary"), "reasoning.summary")
        self._losses.drop_others(reasoning, ("effort", "summary"), "reasoning.")

    def _read_tools(self, tools: list[Json], namespace: str = "", preface: str = "") -> None:
        """`preface` is the description of a namespace, which goes with the first of its tools."""
        for tool in tools:
            kind = tool["type"]
            if kind in ("function", "custom"):
                self._add_tool(kind, tool, namespace, preface)
                preface = ""
            elif kind == "namespace":
                self._read_tools(tool["tools"], require_text(tool["name"]), tool.get("description") or "")
            elif kind == "tool_search" and tool.get("execution") == "client":
                self._prompt.tools.add(_TOOL_SEARCH, tool.get("description"), tool.get("parameters"))
            elif kind == "tool_search":  # Every tool is loaded anyway.
                self._losses.drop("tools.tool_search")
            elif kind == "web_search" and "external_web_access" in tool:
                # Codex offers it in this form, unasked, with every call.
                self._losses.drop("tools.web_search")
            else:
                self._losses.refuse(kind, "a tool of the type ")

    def _read_item(self, item: Json) -> None:
        kind = item.get("type")
        if not kind:
            kind = "message" if "role" in item else "item_reference"
        if kind == "message":
            self._read_message(item)
        elif self._dialogue_only:
            return
        elif kind == "function_call":
            self._add_call(item, as_text(item.get("arguments")))
        elif kind == "custom_tool_call":
            self._add_call(item, as_arguments(item["input"]))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            content = self._parts(item["output"])
            self._add_message("tool", tool_result(item["call_id"], content))
        elif kind == "reasoning":
            text = PARAGRAPH.join(part["text"] for part in item.get("summary") or ())
            parts = self._reasoning(text, item.get("encrypted_content"), "input.reasoning")
            self._add_message("assistant", parts)
        elif kind in ("additional_tools", "tool_search_call", "tool_search_output"):
            self._read_tool_loading(kind, item)
        else:
            self._losses.refuse(kind, "an input item of the type ")
        if len(item) > 2:  # Many have only a role and content.
            self._losses.drop_others(item, _ITEM_FIELDS, "input.")

    def _read_message(self, item: Json) -> None:
        role = item["role"]
        if role == "user":
            self._add_message("user", self._parts(item["content"]))
        elif role == "assistant":
            self._add_message("assistant", [Text(text) for text in self._texts(item["content"])])
        elif role in ("system", "developer"):
            self._add_system(self._texts(item["content"]))
        else:
            self._refuse_role(role)

    def _add_call(self, item: Json, arguments: str) -> None:
        name = self._prompt.tools.name_of(item["name"], item.get("namespace") or "")
        self._add_message("assistant", [ToolUse(require_text(item["call_id"]), name, arguments)])

    def _read_tool_loading(self, kind: str, item: Json) -> None:
        """Reads an item about tools that join in mid-conversation."""
        tools = item.get("tools") or []
        self._read_tools(tools)
        if item.get("execution") != "client":
            return
        call_id = require_text(item["call_id"])
        if kind == "tool_search_call":
            name = self._prompt.tools.name_of(_TOOL_SEARCH.name)
            self._add_message("assistant", [ToolUse(call_id, name, as_text(item["arguments"]))])
        else:
            names = ", ".join(self._names_of(tools)) or "none"
            self._add_message("tool", [ToolResult(call_id, f"These tools can be called now: {names}.")])

    def _names_of(self, tools: list[Json]) -> list[str]:
        name_of = self._prompt.tools.name_of
        names = []
        for tool in tools:
            if tool.get("tools"):
                names += [name_of(member["name"], tool["name"]) for member in tool["tools"]]
            else:
                names.append(name_of(tool["name"]))
        return names
