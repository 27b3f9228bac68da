from gateway.dialects.conversation import CODECS
from gateway.dialects.conversation.base import Json, text_of
from gateway.dialects.translation import openai_request as common
from gateway.dialects.translation.prompt import PARAGRAPH, Prompt, text_in
from gateway.dialects.translation.toolset import Origin, as_arguments
from middleware.messages import Image, Text, ToolResult, ToolUse

_READ = (
    *("model", "input", "instructions", "stream", "max_output_tokens", "tools", "tool_choice"),
    *("parallel_tool_calls", "text", "reasoning", "store", "include", *common.HINTS),
)
_MEANINGFUL = ("previous_response_id", "conversation", "prompt", "top_logprobs")
_OF_AN_ITEM = (
    *("type", "id", "status", "role", "content", "call_id", "name", "namespace", "arguments", "input"),
    *("output", "summary", "encrypted_content", "execution", "tools", "parsed_arguments"),
)
_SEARCH = Origin("tool_search", kind="tool_search")
_LEAST_CAP = 16
"""OpenAI refuses less, and some clients probe a model with a cap of 1."""


def read(body: Json, prompt: Prompt) -> None:
    for name in _MEANINGFUL:
        if body.get(name):
            prompt.refuse(name)
    for name in body.get("include") or ():
        if name == "message.output_text.logprobs":
            prompt.refuse(name)
        elif name != "reasoning.encrypted_content":
            prompt.drop("include")
    prompt.drop_others(body, _READ)
    common.read_common(body, prompt)
    text, reasoning = body.get("text") or {}, body.get("reasoning") or {}
    common.read_format(text.get("format"), prompt)
    prompt.hint("verbosity", text.get("verbosity"), "text.verbosity")
    prompt.drop_others(text, ("format", "verbosity"), "text.")
    prompt.effort, prompt.shows_reasoning = reasoning.get("effort") or "", bool(reasoning.get("summary"))
    prompt.hint("summary", reasoning.get("summary"), "reasoning.summary")
    prompt.drop_others(reasoning, ("effort", "summary"), "reasoning.")
    _read_tools(body.get("tools") or [], prompt)
    prompt.instruct([body.get("instructions") or ""])
    items = body["input"]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        _read_item(item, prompt)
    common.read_choice(body.get("tool_choice"), prompt)


def write(prompt: Prompt) -> Json:
    if prompt.stop:
        prompt.refuse(prompt.stop_given_as)
    items, written = CODECS["responses"].items, list[Json]()
    if (
        prompt.format and prompt.format["type"] == "json_object"
    ):  # which wants the word JSON in `input` itself
        prompt.system, prompt.history = [], [*prompt.system, *prompt.history]
    for each in prompt.history:
        written += [{"role": "system", "content": each}] if isinstance(each, str) else items(each)
    reasoning = {"effort": prompt.effort} if prompt.effort else {}
    if prompt.shows_reasoning and prompt.effort != "none":
        reasoning["summary"] = "auto"
    prompt.take("thinking")
    body = {
        "instructions": PARAGRAPH.join(prompt.system) or None,
        "input": written,
        "max_output_tokens": prompt.max_tokens and max(prompt.max_tokens, _LEAST_CAP),
        "store": False,
        "reasoning": reasoning or None,
        "include": ["reasoning.encrypted_content"] if reasoning else None,
        "text": prompt.take("verbosity") | ({"format": prompt.format} if prompt.format else {}) or None,
        **prompt.take(*common.HINTS),
    }
    if functions := prompt.tools.functions.values():
        chosen = {"type": "function", "name": prompt.chosen}
        # Here `strict` is on unless it is turned off.
        body["tools"] = [{"type": "function", "strict": False} | each for each in functions]
        body["tool_choice"] = chosen if prompt.chosen else prompt.choice or None
        body["parallel_tool_calls"] = prompt.parallel
    return body


def _read_tools(tools: list[Json], prompt: Prompt, namespace: str = "", preface: str = "") -> None:
    for tool in tools:
        if (kind := tool["type"]) in ("function", "custom"):
            common.add_tool(prompt, kind, tool, namespace, preface)
            preface = ""
        elif kind == "namespace":
            _read_tools(tool["tools"], prompt, text_in(tool["name"]), tool.get("description") or "")
        elif kind == "tool_search" and tool.get("execution") == "client":
            prompt.tools.add(_SEARCH, tool.get("description"), tool.get("parameters"))
        elif kind == "tool_search" or (kind == "web_search" and "external_web_access" in tool):
            # Every tool is loaded anyway. And Codex offers a search in this form, unasked, with every call.
            prompt.drop(f"tools.{kind}")
        else:
            prompt.refuse(kind, "a tool of the type ")


def _read_item(item: Json, prompt: Prompt) -> None:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if kind == "message":
        _read_message(item, prompt)
    elif kind in ("function_call", "custom_tool_call"):
        name = prompt.tools.name_of(item["name"], item.get("namespace") or "")
        arguments = text_of(item.get("arguments")) if kind == "function_call" else as_arguments(item["input"])
        prompt.say("assistant", [ToolUse(text_in(item["call_id"]), name, arguments)])
    elif kind in ("function_call_output", "custom_tool_call_output"):
        parts = common.parts_of(item["output"], prompt)
        text = PARAGRAPH.join([part.text for part in parts if isinstance(part, Text)])
        images = (part for part in parts if isinstance(part, Image))
        prompt.say("tool", [ToolResult(text_in(item["call_id"]), text), *images])
    elif kind == "reasoning":
        text = PARAGRAPH.join(each["text"] for each in item.get("summary") or ())
        prompt.say("assistant", prompt.reasoning(text, item.get("encrypted_content"), "input.reasoning"))
    elif kind in ("additional_tools", "tool_search_call", "tool_search_output"):
        _read_loading(kind, item, prompt)
    else:
        prompt.refuse(kind, "an input item of the type ")
    if len(item) > 2:
        prompt.drop_others(item, _OF_AN_ITEM, "input.")


def _read_message(item: Json, prompt: Prompt) -> None:
    if (role := item["role"]) == "user":
        prompt.say("user", common.parts_of(item["content"], prompt))
    elif role == "assistant":
        prompt.say("assistant", [*map(Text, filter(None, common.texts_of(item["content"], prompt)))])
    elif role in ("system", "developer"):
        prompt.instruct(common.texts_of(item["content"], prompt))
    else:
        prompt.refuse(role, "a message with the role ")


def _read_loading(kind: str, item: Json, prompt: Prompt) -> None:
    """Of tools that join in mid-conversation."""
    _read_tools(tools := item.get("tools") or [], prompt)
    if item.get("execution") != "client":
        return
    if kind == "tool_search_call":
        use = ToolUse(
            text_in(item["call_id"]), prompt.tools.name_of(_SEARCH.name), text_of(item["arguments"])
        )
        prompt.say("assistant", [use])
    else:
        names = [
            prompt.tools.name_of(each["name"], tool["name"] if each is not tool else "")
            for tool in tools
            for each in tool.get("tools") or [tool]
        ]
        loaded = f"These tools can be called now: {', '.join(names) or 'none'}."
        prompt.say("tool", [ToolResult(text_in(item["call_id"]), loaded)])
