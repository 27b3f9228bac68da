"""Reads what chat's and Responses' requests have in common: content, tools, tool choice and format."""

from typing import Any

from gateway.dialects.common.json_values import PARAGRAPH, Json, content_blocks, require_text
from gateway.dialects.common.request_reader import NOT_DIALOGUE, RequestReader
from gateway.dialects.common.toolset import ClientTool, with_grammar
from middleware import Request
from middleware.messages import Image, Part, Text

HINTS = (
    *("temperature", "top_p", "user", "safety_identifier", "metadata", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "moderation"),
)
"""The hints that both dialects have, under the same names."""
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_TEXT_FIELDS = ("type", "text", "refusal", "parsed")
_IMAGE_FIELDS = ("type", "image_url", "detail")
_TOOL_FIELDS = ("type", "name", "description", "parameters", "strict", "format")


class OpenAIRequestReader(RequestReader):
    """The base of chat's reader and Responses'."""

    @staticmethod
    def end_user(request: Request) -> str:
        return str(request.get("user", "", str) or request.get("safety_identifier", "", str))

    def _read_shared_settings(self, body: Json) -> None:
        for name in HINTS:
            self._add_hint(name, body.get(name))
        self._add_hint("store", body.get("store") or None)
        self._prompt.parallel_calls = body.get("parallel_tool_calls")

    def _parts(self, content: Any) -> list[Part]:
        if isinstance(content, str):
            return [Text(content)]
        parts: list[Part] = []
        for block in content_blocks(content):
            kind = block["type"]
            if self._dialogue_only and kind in NOT_DIALOGUE:
                continue
            if kind in _TEXT_TYPES:
                text = block["refusal"] if kind == "refusal" else block["text"]
                parts.append(Text(require_text(text)))
                self._losses.drop_others(block, _TEXT_FIELDS)
            elif kind not in ("image_url", "input_image"):
                self._losses.refuse_content(kind, "content of the type ")
            elif not block.get("image_url"):
                self._losses.refuse_content("file_id", "an image by its ")
            else:
                parts.append(_image(block))
                self._losses.drop_others(block, _IMAGE_FIELDS)
        return parts

    def _texts(self, content: Any) -> list[str]:
        """Reads content where no target takes an image. Empty texts are left out."""
        parts = self._parts(content)
        texts = [part.text for part in parts if isinstance(part, Text)]
        if len(texts) < len(parts):
            self._losses.refuse("image", "outside of a user's message or a result, an ")
        return [text for text in texts if text]

    def _add_tool(self, kind: str, tool: Json, namespace: str = "", preface: str = "") -> None:
        """Adds a function or a custom tool. `preface` goes before its description."""
        client_tool = ClientTool(require_text(tool["name"]), namespace, kind)
        description = PARAGRAPH.join(filter(None, (preface, tool.get("description"))))
        form = tool.get("format") or {}
        if form.get("type") == "grammar":
            description = with_grammar(description, form.get("grammar") or form)
            self._losses.drop("tools.format")
        self._prompt.tools.add(client_tool, description, tool.get("parameters"), tool.get("strict"))
        self._losses.drop_others(tool, _TOOL_FIELDS, "tools.")

    def _read_tool_choice(self, choice: Any) -> None:
        prompt = self._prompt
        if choice in (None, "auto", "none", "required"):
            prompt.tool_choice = choice or ""
        elif choice["type"] in ("function", "custom"):
            prompt.tool_choice = "required"
            prompt.forced_tool = self._tool_named_by(choice)
        elif choice["type"] == "allowed_tools":
            allowed = choice.get("allowed_tools") or choice  # Chat nests what Responses has flat.
            prompt.tools.keep_only({self._tool_named_by(entry) for entry in allowed["tools"]})
            self._read_tool_choice(require_text(allowed["mode"]))
        else:
            self._losses.refuse(choice["type"], "a `tool_choice` of the type ")

    def _tool_named_by(self, entry: Json) -> str:
        named = entry.get(entry["type"]) or entry
        return self._prompt.tools.name_of(require_text(named["name"]), named.get("namespace") or "")

    def _read_format(self, form: Json | None) -> None:
        if form is None or form["type"] == "text":
            return
        if form["type"] in ("json_schema", "json_object"):
            self._prompt.output_format = {"type": form["type"]} | (form.get("json_schema") or form)
        else:
            self._losses.refuse(form["type"], "a format of the type ")


def _image(block: Json) -> Image:
    image = block["image_url"]
    if isinstance(image, str):  # As Responses has it.
        url = image
        detail = block.get("detail")
    else:
        url = image["url"]
        detail = image.get("detail")
    if detail in (None, "auto"):
        detail = ""
    return Image(require_text(url), require_text(detail))
