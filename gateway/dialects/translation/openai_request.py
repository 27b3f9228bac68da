"""What chat's and Responses' requests have in common."""

from typing import Any

from gateway.dialects.conversation.base import Json
from gateway.dialects.translation.prompt import Prompt, blocks_of, text_in
from gateway.dialects.translation.toolset import Origin, with_grammar
from middleware.messages import Image, Part, Text

HINTS = (
    *("temperature", "top_p", "user", "safety_identifier", "metadata", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "moderation"),
)
_TEXTS = ("text", "input_text", "output_text", "refusal")
_OF_A_TEXT = ("type", "text", "refusal", "parsed")
_OF_A_TOOL = ("type", "name", "description", "parameters", "strict")


def read_common(body: Json, prompt: Prompt) -> None:
    for name in HINTS:
        prompt.hint(name, body.get(name))
    prompt.hint("store", body.get("store") or None)
    prompt.parallel = body.get("parallel_tool_calls")


def parts_of(content: Any, prompt: Prompt) -> list[Part]:
    if isinstance(content, str):
        return [Text(content)]
    parts: list[Part] = []
    for block in blocks_of(content):
        if (kind := block["type"]) in _TEXTS:
            parts.append(Text(text_in(block["refusal" if kind == "refusal" else "text"])))
            prompt.drop_others(block, _OF_A_TEXT)
        elif kind not in ("image_url", "input_image"):
            prompt.refuse(kind, "content of the type ")
        elif not (image := block.get("image_url")):
            prompt.refuse("file_id", "an image by its ")
        else:
            url, detail = (
                (image, block.get("detail"))
                if isinstance(image, str)
                else (image["url"], image.get("detail"))
            )
            parts.append(Image(text_in(url), "" if detail in (None, "auto") else text_in(detail)))
            prompt.drop_others(block, ("type", "image_url", "detail"))
    return parts


def texts_of(content: Any, prompt: Prompt) -> list[str]:
    """Where no target takes an image."""
    parts = parts_of(content, prompt)
    if not all(isinstance(part, Text) for part in parts):
        prompt.refuse("image", "outside of a user's message or a result, an ")
    return [part.text for part in parts if isinstance(part, Text)]


def add_tool(prompt: Prompt, kind: str, tool: Json, namespace: str = "", preface: str = "") -> None:
    origin = Origin(text_in(tool["name"]), namespace, kind)
    description = "\n\n".join(filter(None, (preface, tool.get("description"))))
    if (form := tool.get("format") or {}).get("type") == "grammar":
        description = with_grammar(description, form.get("grammar") or form)
        prompt.drop("tools.format")
    prompt.tools.add(origin, description, tool.get("parameters"), tool.get("strict"))
    prompt.drop_others(tool, (*_OF_A_TOOL, "format"), "tools.")


def read_choice(choice: Any, prompt: Prompt) -> None:
    def name_in(entry: Json) -> str:
        named = entry.get(entry["type"]) or entry
        return prompt.tools.name_of(text_in(named["name"]), named.get("namespace") or "")

    if choice in (None, "auto", "none", "required"):
        prompt.choice = choice or ""
    elif choice["type"] in ("function", "custom"):
        prompt.choice, prompt.chosen = "required", name_in(choice)
    elif choice["type"] == "allowed_tools":
        allowed = choice.get("allowed_tools") or choice
        prompt.tools.keep_only({*map(name_in, allowed["tools"])})
        read_choice(text_in(allowed["mode"]), prompt)
    else:
        prompt.refuse(choice["type"], "a `tool_choice` of the type ")


def read_format(form: Json | None, prompt: Prompt) -> None:
    if form is None or form["type"] == "text":
        return
    if form["type"] in ("json_schema", "json_object"):
        prompt.format = {"type": form["type"]} | (form.get("json_schema") or form)
    else:
        prompt.refuse(form["type"], "a format of the type ")
