from gateway.dialects.conversation import CODECS
from gateway.dialects.conversation.base import Json, text_of
from gateway.dialects.translation import openai_request as common
from gateway.dialects.translation import reasoning_envelope as seals
from gateway.dialects.translation.prompt import PARAGRAPH, Prompt, text_in
from gateway.dialects.translation.toolset import as_arguments
from middleware.messages import Image, Part, Text, ToolResult, ToolUse

_READ = (
    *("model", "messages", "stream", "stream_options", "max_tokens", "max_completion_tokens", "stop", "n"),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort", "verbosity"),
    *("store", "modalities", *common.HINTS),
)
_MEANINGFUL = (
    *("audio", "logprobs", "top_logprobs", "logit_bias", "web_search_options", "functions", "function_call"),
    *("grammar", "json_schema", "guided_json", "guided_regex", "guided_choice", "structured_outputs"),
)
_OF_A_MESSAGE = ("role", "content", "tool_call_id")
_OF_A_REPLY = ("role", "content", "refusal", "tool_calls", "reasoning_content", "reasoning_details", "parsed")


def read(body: Json, prompt: Prompt) -> None:
    for name in _MEANINGFUL:
        if body.get(name) or (name == "web_search_options" and body.get(name) is not None):
            prompt.refuse(name)
    if (body.get("n") or 1) > 1:
        prompt.refuse("n")
    if set(body.get("modalities") or ()) - {"text"}:
        prompt.refuse("modalities")
    prompt.drop_others(body, _READ)
    common.read_common(body, prompt)
    prompt.hint("verbosity", body.get("verbosity"))
    prompt.stop = [stop] if isinstance(stop := body.get("stop") or [], str) else stop
    prompt.effort = body.get("reasoning_effort") or ""
    prompt.shows_reasoning = bool(prompt.effort)
    common.read_format(body.get("response_format"), prompt)
    for tool in body.get("tools") or ():
        if (kind := tool["type"]) in ("function", "custom"):
            common.add_tool(prompt, kind, tool[kind])
            prompt.drop_others(tool, ("type", kind))
        else:
            prompt.refuse(kind, "a tool of the type ")
    common.read_choice(body.get("tool_choice"), prompt)
    for message in body["messages"]:
        _read_message(message, prompt)


def write(prompt: Prompt) -> Json:
    target, items = prompt.target, CODECS["chat"].items
    messages: list[Json] = []
    for each in (*([PARAGRAPH.join(prompt.system)] if prompt.system else ()), *prompt.history):
        messages += [{"role": "system", "content": each}] if isinstance(each, str) else items(each)
    for message in messages if target.call_fields else ():
        for call in message.get("tool_calls", ()):
            call |= target.call_fields
    body = {
        "messages": messages,
        target.max_tokens_field: prompt.max_tokens,
        "stop": prompt.stop or None,
        "reasoning_effort": prompt.effort or None,
        **prompt.take(*common.HINTS, "verbosity"),
    }
    if functions := prompt.tools.functions.values():
        chosen = {"type": "function", "function": {"name": prompt.chosen}}
        body["tools"] = [{"type": "function", "function": each} for each in functions]
        body["tool_choice"] = chosen if prompt.chosen else prompt.choice or None
        body["parallel_tool_calls"] = prompt.parallel
    if (form := prompt.format) is not None:
        described = {name: value for name, value in form.items() if name != "type"}
        body["response_format"] = {"type": form["type"]} | ({"json_schema": described} if described else {})
    return body


def _read_message(message: Json, prompt: Prompt) -> None:
    role, content = message["role"], message.get("content")
    if role == "user":
        prompt.say("user", common.parts_of(content, prompt))
    elif role == "assistant":
        prompt.say("assistant", _reply_parts(message, prompt))
    elif role == "tool":
        parts = common.parts_of(content, prompt)
        text = PARAGRAPH.join([part.text for part in parts if isinstance(part, Text)])
        images = (part for part in parts if isinstance(part, Image))
        prompt.say("tool", [ToolResult(text_in(message["tool_call_id"]), text), *images])
    elif role in ("system", "developer"):
        prompt.instruct(common.texts_of(content, prompt))
    else:
        prompt.refuse(role, "a message with the role ")
    if len(message) > 2:
        prompt.drop_others(message, _OF_A_REPLY if role == "assistant" else _OF_A_MESSAGE, "messages.")


def _reply_parts(message: Json, prompt: Prompt) -> list[Part]:
    parts: list[Part] = []
    thought, taken = message.get("reasoning_content") or "", 0
    for detail in message.get("reasoning_details") or ():
        length = seals.length_in(sealed) if seals.is_seal(sealed := detail.get("data")) else 0
        if not 0 <= length <= len(thought) - taken:  # a signature without its text would be refused
            sealed, length = None, 0
        parts += prompt.reasoning(thought[taken : taken + length], sealed, "messages.reasoning_details")
        taken += length
    if taken < len(thought):
        prompt.drop("messages.reasoning_content")
    for name in ("audio", "function_call"):
        if message.get(name):
            prompt.refuse(name)
    parts += map(
        Text, filter(None, common.texts_of(message.get("content") or message.get("refusal"), prompt))
    )
    for call in message.get("tool_calls") or ():
        made = call.get("function") or call["custom"]
        arguments = text_of(made.get("arguments")) if call.get("function") else as_arguments(made["input"])
        parts.append(ToolUse(text_in(call["id"]), prompt.tools.name_of(made["name"]), arguments))
        prompt.drop_others(call, ("id", "type", "index", "function", "custom"), "tool_calls.")
    return parts
