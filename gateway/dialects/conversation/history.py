"""Reads the conversation that a client sends to `agent/NAME`, in any of the three dialects.

The agent has its own tools, so the client's are left out, and so are their calls in the history.
"""

from typing import Any, NamedTuple

from middleware import Request
from middleware.errors import invalid
from middleware.messages import Image, Message, Part, Text

_TEXTS = ("text", "input_text", "output_text")
_NOT_THE_AGENTS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "refusal")
_KEPT_ELSEWHERE = ("previous_response_id", "conversation", "thread")


class History(NamedTuple):
    instructions: str
    messages: list[Message]
    user: str


def read_history(request: Request, dialect: str) -> History:
    for name in _KEPT_ELSEWHERE:
        if request.get(name):
            raise invalid(f"An agent takes no `{name}`: send the whole history, or use its turns route.")
    field = "input" if dialect == "responses" else "messages"
    items = request.get(field, [], str | list[dict[str, Any]])
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    instructions, messages = [], []
    try:
        for item in (
            {"role": "system", "content": request.get("system") or request.get("instructions")},
            *items,
        ):
            if (role := item.get("role")) in ("system", "developer"):
                instructions += [part.text for part in _parts(item.get("content")) if isinstance(part, Text)]
            elif role in ("user", "assistant") and (parts := _parts(item.get("content"))):
                messages.append(Message(role, parts))
    except (AttributeError, LookupError, TypeError):
        raise invalid(f"The field `{field}` has a message of no known shape.") from None
    if not messages or messages[-1].role != "user":
        raise invalid(f"For an agent, `{field}` must end with a message of the user's.")
    user = request.get("user", "", str) or request.get("safety_identifier", "", str)
    if dialect == "messages":
        user = request.get("metadata", {}, dict[str, Any]).get("user_id") or ""
    return History("\n\n".join(instructions), messages, str(user))


def _parts(content: Any) -> tuple[Part, ...]:
    parts: list[Part] = []
    given: Any = [{"type": "text", "text": content}] if isinstance(content, str) else content or ()
    for part in given:
        if (kind := part["type"]) in _TEXTS:
            if (text := part["text"]).strip():
                parts.append(Text(f"\n\n{text}" if any(type(each) is Text for each in parts) else text))
        elif kind in ("image_url", "input_image"):
            url = part["image_url"]
            parts.append(Image(url if isinstance(url, str) else url["url"].strip()))
        elif kind == "image":
            source = part["source"]
            inline = source["type"] == "base64"
            parts.append(
                Image(
                    f"data:{source['media_type']};base64,{source['data']}" if inline else str(source["url"])
                )
            )
        elif kind not in _NOT_THE_AGENTS:
            raise invalid(f"An agent takes text and images, and no `{str(kind)[:50]}`.")
    return tuple(parts)
