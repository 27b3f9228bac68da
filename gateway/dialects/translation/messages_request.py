import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from gateway.dialects.conversation import CODECS
from gateway.dialects.conversation.base import Json, text_of
from gateway.dialects.translation.prompt import PARAGRAPH, Prompt, Role, blocks_of, text_in
from gateway.dialects.translation.toolset import Origin, is_closed
from middleware.messages import Image, Message, Part, Text, ToolResult, ToolUse

_READ = (
    *("model", "messages", "system", "stream", "max_tokens", "stop_sequences", "temperature", "top_p"),
    *("tools", "tool_choice", "thinking", "output_config", "output_format", "metadata"),
)
_MEANINGFUL = ("container", "thread", "mcp_servers", "compaction", "resumption", "inference_geo")
_OF_A_BLOCK = (
    *("type", "text", "source", "id", "name", "input", "caller", "tool_use_id", "content", "is_error"),
    *("thinking", "signature", "data", "tool_name", "parsed_output"),
)
_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_EFFORT_UP_TO = ((2_048, "low"), (16_384, "medium"), (float("inf"), "high"))
_BILLING = "x-anthropic-billing-header:"
"""Claude Code's first system block, which is for Anthropic's API and not for a model."""
_LONGEST_USER = 64


def read(body: Json, prompt: Prompt) -> None:
    for name in _MEANINGFUL:
        if body.get(name):
            prompt.refuse(name)
    prompt.drop_others(body, _READ)
    prompt.stop, prompt.stop_given_as = body.get("stop_sequences") or [], "stop_sequences"
    for name in ("temperature", "top_p"):
        prompt.hint(name, body.get(name))
    if user := (body.get("metadata") or {}).get("user_id"):
        short = user if len(user) <= _LONGEST_USER else hashlib.sha256(user.encode()).hexdigest()
        prompt.hint("user", short, "metadata.user_id")
    _read_output(body, prompt)
    _read_tools(body, prompt)
    _read_system(body.get("system"), prompt)
    for message in body["messages"]:
        if (role := message["role"]) == "system":
            _read_system(message.get("content"), prompt)
        elif role in ("user", "assistant"):
            _read_message(role, message["content"], prompt)
        else:
            prompt.refuse(role, "a message with the role ")
        if len(message) > 2:
            prompt.drop_others(message, ("role", "content"), "messages.")
    if prompt.ends_with_a_reply:
        prompt.refuse("prefill", "a last message of the assistant's as a ")


def write(prompt: Prompt) -> Json:
    items, messages = CODECS["messages"].items, list[Json]()
    history = prompt.history.copy()
    if history and isinstance(last := history[-1], str) and prompt.messages()[-1].role == "assistant":
        history[-1] = Message.user(last)  # it is what the model must answer
    for message in _with_distinct_ids(each for each in history if isinstance(each, Message)):
        if any(isinstance(part, Image) and part.detail for part in message.parts):
            prompt.drop("detail")
        for item in items(message):
            if messages and messages[-1]["role"] == item["role"]:
                messages[-1]["content"] += item["content"]
            else:
                messages.append(item)
    if not messages or messages[-1]["role"] == "assistant":  # which would be taken as the start of the reply
        prompt.refuse("prefill", "a history that doesn't end with the user or a result, as a ")
    system = [*prompt.system, *(each for each in history if isinstance(each, str))]
    user = prompt.take("safety_identifier") or prompt.take("user")
    if "moderation" in prompt.hints:
        prompt.refuse("moderation")
    body = {
        "max_tokens": prompt.target.output_ceiling if prompt.max_tokens is None else prompt.max_tokens,
        "system": PARAGRAPH.join(system) or None,
        "messages": messages,
        "stop_sequences": prompt.stop or None,
        "metadata": {"user_id": user.popitem()[1]} if user else None,
        "thinking": (thinking := _thinking(prompt)),
        "output_config": _output_config(prompt) or None,
    }
    if thinking is None or thinking["type"] == "disabled":  # a model that thinks takes neither
        body |= prompt.take("top_p")
        if prompt.hints.get("temperature", ("", 0))[1] <= 1:
            body |= prompt.take("temperature")
    if functions := prompt.tools.functions.values():
        body["tools"] = [
            {"input_schema" if name == "parameters" else name: value for name, value in each.items()}
            for each in functions
        ]
        body["tool_choice"] = _choice(prompt)
    return body


def _with_distinct_ids(messages: Iterable[Message]) -> Iterator[Message]:
    """Some servers number each reply's calls anew, and Messages refuses an id that comes twice."""
    uses: Counter[str] = Counter()
    for message in messages:
        parts = list(message.parts)
        for place, part in enumerate(parts):
            if isinstance(part, ToolUse | ToolResult):
                uses[part.id] += isinstance(part, ToolUse)
                if uses[part.id] > 1:
                    parts[place] = replace(part, id=f"{part.id}_{uses[part.id]}")
        yield replace(message, parts=tuple(parts))


def _read_output(body: Json, prompt: Prompt) -> None:
    config, thinking = body.get("output_config") or {}, body.get("thinking") or {"type": ""}
    prompt.drop_others(config, ("effort", "format"), "output_config.")
    if form := config.get("format") or body.get("output_format"):
        strict = _strict(form["schema"], prompt, "output_config.format.strict")
        prompt.format = {
            "type": "json_schema",
            "name": "response",
            "schema": form["schema"],
            "strict": strict,
        }
    prompt.effort = config.get("effort") or ""
    if thinking["type"] == "disabled":
        prompt.drop("thinking")  # `none` is refused by models that can't reason, and by those that must
    elif thinking["type"]:
        prompt.shows_reasoning = True
        if "budget_tokens" in thinking and not prompt.effort:
            prompt.effort = next(name for most, name in _EFFORT_UP_TO if thinking["budget_tokens"] <= most)
        if not prompt.effort:
            prompt.hint("thinking", thinking)


def _read_tools(body: Json, prompt: Prompt) -> None:
    for tool in body.get("tools") or ():
        if (kind := tool.get("type") or "custom") == "custom":
            schema = tool["input_schema"]
            strict = tool.get("strict") and _strict(schema, prompt, "tools.strict")
            prompt.tools.add(Origin(text_in(tool["name"])), tool.get("description"), schema, strict)
            known = ("type", "name", "description", "input_schema", "strict", "cache_control")
            prompt.drop_others(tool, known, "tools.")
            prompt.drop_others({"cache_control": tool.get("cache_control")}, ())
        elif kind.startswith("tool_search_tool"):  # every tool is loaded anyway
            prompt.drop("tools.tool_search")
        else:
            prompt.refuse(kind, "a tool of the type ")
    if choice := body.get("tool_choice"):
        prompt.choice = _CHOICES[choice["type"]]
        prompt.chosen = prompt.tools.name_of(choice["name"]) if choice["type"] == "tool" else ""
        prompt.parallel = False if choice.get("disable_parallel_tool_use") else None


def _strict(schema: Json, prompt: Prompt, name: str) -> bool:
    if not (closed := is_closed(schema)):
        prompt.drop(name)
    return closed


def _read_system(content: Any, prompt: Prompt) -> None:
    parts = [part for block in blocks_of(content) for part in _parts(block, prompt)]
    texts = [text_in(getattr(part, "text", None)) for part in parts]
    if texts and texts[0].startswith(_BILLING):
        prompt.drop(_BILLING[:-1])
        texts[0] = texts[0].partition("\n")[2]
    prompt.instruct(texts)


def _read_message(role: Role, content: Any, prompt: Prompt) -> None:
    if isinstance(content, str):
        prompt.say(role, [Text(content)])
        return
    said: list[Part] = []
    results: list[Part] = []
    for block in content:
        (results if block["type"] == "tool_result" else said).extend(_parts(block, prompt))
    if results:
        prompt.say("tool", results)
    prompt.say(role, said)


def _parts(block: Json, prompt: Prompt) -> list[Part]:
    if len(block) > 2:
        prompt.drop_others(block, _OF_A_BLOCK)
    match block["type"]:
        case "text":
            return [Text(text_in(block["text"]))]
        case "tool_use":
            return [
                ToolUse(text_in(block["id"]), prompt.tools.name_of(block["name"]), text_of(block["input"]))
            ]
        case "tool_result":
            inner = [part for each in blocks_of(block.get("content")) for part in _parts(each, prompt)]
            text = PARAGRAPH.join([part.text for part in inner if isinstance(part, Text)])
            result = ToolResult(text_in(block["tool_use_id"]), text, bool(block.get("is_error")))
            return [result, *(part for part in inner if isinstance(part, Image))]
        case "tool_reference":
            return [Text(f"The tool {prompt.tools.name_of(block['tool_name'])} can be called now.")]
        case "thinking" | "redacted_thinking":
            return prompt.reasoning(block.get("thinking") or "", block.get("signature"), "messages.thinking")
        case "image":
            if (source := block["source"])["type"] == "base64":
                return [Image(f"data:{source['media_type']};base64,{source['data']}")]
            if source["type"] == "url":
                return [Image(text_in(source["url"]))]
            prompt.refuse("file_id", "an image by its ")
        case kind:
            prompt.refuse(kind, "a block of the type ")
    return []


def _thinking(prompt: Prompt) -> Json | None:
    if prompt.effort == "none":
        return {"type": "disabled"}
    # Thinking is refused together with a tool that is forced.
    if prompt.choice == "required" or not (prompt.effort or prompt.shows_reasoning):
        return None
    prompt.take("summary")
    return {"type": "adaptive"} | ({"display": "summarized"} if prompt.shows_reasoning else {})


def _output_config(prompt: Prompt) -> Json:
    config: Json = {}
    if prompt.effort not in ("", "none"):
        config["effort"] = "low" if prompt.effort == "minimal" else prompt.effort
    if (form := prompt.format) is not None:
        if form["type"] == "json_object":
            prompt.refuse("json_object", "a format of the type ")
        else:
            described = {"description": form["description"]} if form.get("description") else {}
            config["format"] = {"type": "json_schema", "schema": described | form["schema"]}
    return config


def _choice(prompt: Prompt) -> Json | None:
    choice: Json = {"type": "any" if prompt.choice == "required" else prompt.choice or "auto"}
    if prompt.chosen:
        choice = {"type": "tool", "name": prompt.chosen}
    if prompt.parallel is False and prompt.choice != "none":
        return choice | {"disable_parallel_tool_use": True}
    return choice if prompt.choice else None
