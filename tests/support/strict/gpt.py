"""What OpenAI's chat and Responses APIs refuse, and a server with a chat template.

Fields and items are the SDK's types. What each model takes is from the SDK's docstrings and pydantic-ai's
profiles/openai.py. The other rules are worded as recorded errors are, or from memory. One rule is not
enforced: from GPT-5.6, chat takes tools only from a model whose reasoning is off.
"""

import re

from tests.support.strict import schemas
from tests.support.strict.shapes import check_shape, objects_in, require

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_SAMPLING = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}}
_OPTIONAL = frozenset({"id", "status", "annotations", "detail", "strict", "parameters", "logprobs", "result"})
_CALLS = ("function_call", "custom_tool_call")


class Model:
    """A name that isn't OpenAI's is taken for the newest GPT."""

    def __init__(self, name):
        found = re.search(r"gpt-(\d)(?:\.(\d))?", name)
        version = (int(found[1]), int(found[2] or 0)) if found else (99, 0)
        if re.match(r"o\d", name):
            version = (4, 9)
        self.reasons = version >= (4, 9)
        self.reasons_unasked = self.reasons and not (5, 1) <= version <= (5, 4)
        self.verbosity = version >= (5, 0)
        self.stops = not self.reasons or name.startswith("o3-mini")
        self.efforts = {"low", "medium", "high"} if self.reasons else set()
        if version == (5, 0):
            self.efforts.add("minimal")
        if version >= (5, 1) and not re.search(r"astra|-pro|6\.1-sol", name):
            self.efforts.add("none")
        if version >= (5, 2):
            self.efforts.add("xhigh")
        if version >= (5, 6):
            self.efforts.add("max")


def check_chat(name, body):
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase

    model = Model(name)
    check_shape(_without(body, "stream"), CompletionCreateParamsBase, optional=frozenset({"strict"}))
    _check_settings(model, body, body.get("reasoning_effort"))
    require("max_tokens" not in body or not model.reasons, "Unsupported parameter: 'max_tokens'.")
    require(body.get("store") or not body.get("metadata"), "'metadata' is only allowed with 'store'.")
    if stop := body.get("stop"):
        require(model.stops, "Unsupported parameter: 'stop' is not supported with this model.")
        require(isinstance(stop, str) or len(stop) <= 4, "Invalid 'stop': array too long.")
    require(body.get("stream") or not body.get("stream_options"), "'stream_options' needs 'stream'.")
    tools = body.get("tools")
    require(tools is None or 1 <= len(tools) <= 128, "Invalid 'tools': expected 1 to 128 of them.")
    for field in ("tool_choice", "parallel_tool_calls"):
        require(tools or field not in body, f"'{field}' is only allowed when 'tools' are specified.")
    declared = [{"type": tool["type"], **tool[tool["type"]]} for tool in tools or ()]
    choice = body.get("tool_choice")
    _check_tools(declared, choice.get("function", {}).get("name") if isinstance(choice, dict) else None)
    output = body.get("response_format") or {}
    _check_output(output | output.get("json_schema", {}), body["messages"])
    _check_chat_messages(body["messages"], longest_id=40)
    for part in objects_in([message.get("content") for message in body["messages"]]):
        require(part.get("type") != "input_audio" or "audio" in name, "Content blocks can't be audio.")
        if part.get("type") == "file":
            _check_file(part["file"], r"application/pdf")
        if part.get("type") == "image_url":
            _check_image(part["image_url"]["url"])


def check_template(body):
    """As Qwen's template under llama.cpp or vLLM, which ignore the fields that they don't know."""
    for n, message in enumerate(body["messages"]):
        require(message["role"] in ("system", "user", "assistant", "tool"), "Unexpected message role.")
        require(message["role"] != "system" or n == 0, "System message must be at the beginning.")
        if isinstance(message.get("content"), list):
            known = all(part["type"] in ("text", "image_url") for part in message["content"])
            require(known, "Unexpected item type in content.")
    require(any(each["role"] == "user" for each in body["messages"]), "No user query found in messages.")
    _check_chat_messages(body["messages"], longest_id=1000)


def check_responses(name, body):
    from openai.types.responses.response_create_params import ResponseCreateParamsBase

    optional = _OPTIONAL | {"instructions", "phase"}
    known = _without(body, "stream", "client_metadata")
    if isinstance(body.get("input"), list):
        known["input"] = [_as_the_sdk_has_it(item) for item in body["input"]]
    check_shape(known, ResponseCreateParamsBase, optional=optional)
    _check_settings(Model(name), body, (body.get("reasoning") or {}).get("effort"))
    require((body.get("max_output_tokens") or 16) >= 16, "Invalid 'max_output_tokens': expected >= 16.")
    stored = any(body.get(field) for field in ("previous_response_id", "conversation", "prompt"))
    require(stored or body.get("input"), 'One of "input" or "previous_response_id" must be provided.')
    items = body["input"] if isinstance(body.get("input"), list) else []
    tools = [*body.get("tools", ()), *(tool for item in items for tool in item.get("tools", ()))]
    choice = body.get("tool_choice")
    _check_tools(tools, choice.get("name") if isinstance(choice, dict) else None)
    require(tools or choice != "required", "Tool choice 'required' must be specified with 'tools' parameter.")
    searched = any(tool["type"] == "tool_search" for tool in tools)
    deferred = any(tool.get("defer_loading") for tool in body.get("tools", ()))
    require(
        searched or not deferred, "Invalid Value: 'tools.defer_loading'. Deferred tools need tool_search."
    )
    _check_output((body.get("text") or {}).get("format") or {}, body.get("input"))
    _check_response_pairs(items, stored)
    for n, item in enumerate(items):
        _check_item(f"input[{n}]", item, body)


def _as_the_sdk_has_it(item):
    """Takes out what Codex was seen to send, and the SDK has no type for."""
    if item.get("type") == "agent_message":
        return {"role": "user", "content": ""}
    if item.get("type") == "reasoning" and not item.get("content"):
        item = _without(item, "content")
    return _without(item, "status", "internal_chat_message_metadata_passthrough")


def _without(body, *fields):
    return {field: each for field, each in body.items() if field not in fields}


def _check_settings(model, body, effort):
    require(not effort or effort in model.efforts, f"Unsupported value: effort {effort!r} with this model.")
    verbosity = (body.get("text") or body).get("verbosity", "medium")
    require(model.verbosity or verbosity == "medium", f"'verbosity' does not support {verbosity!r}.")
    reasoning = effort != "none" if effort else model.reasons_unasked
    for field, usual in _SAMPLING.items():
        changed = body.get(field) not in (None, usual)
        require(not (reasoning and changed), f"Unsupported parameter: '{field}' with this model.")
    require(0 <= (body.get("temperature") or 0) <= 2, "Invalid 'temperature': expected 0 to 2.")
    for field, longest in (("user", 256), ("safety_identifier", 128), ("prompt_cache_key", 64)):
        require(len(body.get(field) or "") <= longest, f"Invalid '{field}': string too long.")


def _check_tools(tools, forced):
    tools = [inner for tool in tools for inner in (tool, *tool.get("tools", ()))]
    for tool in tools:
        if tool["type"] in ("function", "custom", "namespace"):
            require(_NAME.fullmatch(tool["name"]), f"Invalid tool name: expected {_NAME.pattern}.")
        if tool["type"] == "function":
            schemas.check_openai(
                tool.get("parameters"), f"function {tool['name']!r}", strict=tool.get("strict")
            )
    require(
        not forced or any(tool.get("name") == forced for tool in tools), "Tool choice not found in 'tools'."
    )


def _check_output(output, prompt):
    if output.get("type") == "json_object":
        require("json" in str(prompt).lower(), "The input must contain the word 'json' to use 'json_object'.")
    if output.get("type") == "json_schema":
        require(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", output["name"]), "Invalid name of the output format.")
        schemas.check_openai(
            output.get("schema"), "response_format", strict=output.get("strict"), is_tool=False
        )


def _check_chat_messages(messages, *, longest_id):
    require(messages, "Invalid 'messages': empty array.")
    unanswered = (
        "An assistant message with 'tool_calls' must be followed by tool messages responding to each."
    )
    waiting = set()
    for n, message in enumerate(messages):
        calls = message.get("tool_calls")
        require(calls != [], f"Invalid 'messages[{n}].tool_calls': empty array.")
        require(message.get("content") != [], f"Invalid 'messages[{n}].content': empty array.")
        filled = calls or any(message.get(name) is not None for name in ("content", "refusal", "audio"))
        require(filled, f"Invalid value for 'messages[{n}].content': expected a string, got null.")
        if message["role"] == "tool":
            expected = message["tool_call_id"] in waiting
            require(
                expected, f"messages[{n}]: role 'tool' must be a response to a message with 'tool_calls'."
            )
            waiting.remove(message["tool_call_id"])
            continue
        require(not waiting, unanswered)
        for call in calls or ():
            require(0 < len(call["id"]) <= longest_id, f"Invalid 'messages[{n}].tool_calls.id': bad length.")
            require(_NAME.fullmatch(call[call["type"]]["name"]), f"Invalid 'messages[{n}].tool_calls.name'.")
            waiting.add(call["id"])
    require(not waiting, unanswered)


def _check_response_pairs(items, stored):
    waiting, called = set(), set()
    for n, item in enumerate(items):
        kind = item.get("type", "message")
        if kind in _CALLS:
            require(0 < len(item["call_id"]) <= 64, f"Invalid 'input[{n}].call_id': bad length.")
            require(_NAME.fullmatch(item["name"]), f"Invalid 'input[{n}].name': expected {_NAME.pattern}.")
            waiting.add(item["call_id"])
        if kind.endswith("_call"):
            called.add(item.get("call_id"))
        elif kind.removesuffix("_output") in _CALLS:
            require(stored or item["call_id"] in called, f"No tool call found for the output at input[{n}].")
            waiting.discard(item["call_id"])
    require(not waiting, "No tool output found for function call.")


def _check_item(where, item, body):
    kind = item.get("type", "message")
    prefix = {"message": "msg", "function_call": "fc", "reasoning": "rs", "custom_tool_call": "ctc"}.get(kind)
    if prefix and item.get("id"):
        require(
            item["id"].startswith(prefix), f"Invalid '{where}.id': expected one that begins with {prefix!r}."
        )
    if kind == "reasoning" and body.get("store") is False:
        require(item.get("encrypted_content"), f"{where}: Items are not persisted when `store` is false.")
    for part in objects_in([item.get("content"), item.get("output")]):
        if kind == "message" and "type" in part and item["role"] == "assistant":
            require(not part["type"].startswith("input_"), f"{where}: Supported values are 'output_text'.")
        if part.get("type") == "input_file":
            _check_file(part, r"(application|text)/[^;,]+")
        if part.get("type") == "input_image" and not part.get("file_id"):
            _check_image(part.get("image_url") or "")


def _check_file(file, media_type):
    sources = [field for field in ("file_data", "file_id", "file_url") if file.get(field)]
    require(len(sources) == 1, "A file needs exactly one of 'file_data', 'file_id' and 'file_url'.")
    if sources == ["file_data"]:
        require(file.get("filename"), "Missing required parameter: 'filename'.")
        known = re.match(rf"data:{media_type};base64,.", file["file_data"])
        require(known, "Invalid file data: expected a base64-encoded data URL with a supported MIME type.")


def _check_image(url):
    require(re.match(r"https?://|data:image/(png|jpe?g|gif|webp);base64,.", url), "Invalid image URL.")
