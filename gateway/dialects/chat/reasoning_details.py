"""Carries a chat provider's `reasoning_details` through a reasoning envelope, and back unchanged.

The envelope's data is JSON in base64, and clients keep it, so it is a stored format. It has the entries
without their texts, and where each text lies in the reasoning that the client was shown.
"""

import base64

import msgspec

from gateway.dialects.common.json_values import Json, as_text, encode
from gateway.dialects.common.reasoning_envelope import Signature

KIND = "reasoning_details"
_TEXT_FIELDS = ("text", "summary")
_FIELDS_IN_PIECES = (*_TEXT_FIELDS, "thinking", "signature", "data")


class _Entry(msgspec.Struct):
    fields: Json
    spans: dict[str, tuple[int, int]]


class _Sealed(msgspec.Struct):
    entries: list[_Entry]
    length: int
    """That of the text which the spans refer to."""
    text_field: str
    """The message's own field for that text, if it had one."""
    text_end: int


def text_in(details: list[Json]) -> str:
    """Returns what can be read of some entries."""
    return "".join(text for detail in details for text in _texts(detail).values())


def seal(details: list[Json], text: str, text_field: str) -> tuple[Signature, str]:
    """Returns the signature for the reasoning `text`, and the entries' texts that must be added to it."""
    shown = text
    position = 0
    entries = []
    for detail in details:
        spans = {}
        for name, own in _texts(detail).items():
            start = shown.find(own, position)
            if start < 0:
                start = len(shown)
                shown += own
            position = start + len(own)
            spans[name] = (start, position)
        entries.append(_Entry(detail | dict.fromkeys(spans, ""), spans))
    sealed = _Sealed(entries, len(shown), text_field, len(text))
    return Signature(KIND, base64.urlsafe_b64encode(encode(sealed)).decode()), shown[len(text) :]


def restore(data: str, text: str) -> Json | None:
    """Returns the fields of the provider's message, or None if there are none to give back.

    If the text has been cut or redacted, the entries that had some of it are left out.
    """
    try:
        sealed = msgspec.json.decode(base64.urlsafe_b64decode(data), type=_Sealed)
    except (ValueError, RecursionError):
        return None
    details = []
    position = 0
    for entry in sealed.entries:
        if entry.spans and len(text) != sealed.length:
            continue
        for name, (start, end) in entry.spans.items():
            if not position <= start <= end:  # Spans that overlap could make a small request huge.
                return None
            entry.fields[name] = text[start:end]
            position = end
        details.append(entry.fields)
    fields: Json = {}
    if text and sealed.text_field in ("reasoning", "reasoning_content"):
        fields[sealed.text_field] = text[: sealed.text_end]
    if details:
        fields[KIND] = details
    return fields or None


def merge(message: Json, fields: Json) -> None:
    """Adds the fields of one block of reasoning to a message, after those of its earlier blocks."""
    for name, value in fields.items():
        earlier = message.get(name)
        if isinstance(earlier, str) and isinstance(value, str):
            value = earlier + value
        elif earlier and isinstance(earlier, list) and isinstance(value, list):
            # A signature may come apart from its text, after the reply's own has begun.
            value = [*earlier[:-1], *joined([earlier[-1:], value[:1]]), *value[1:]]
        message[name] = value


def joined(lists: list[list[Json]]) -> list[Json]:
    """Joins the fragments in which a stream brings entries."""
    details: list[Json] = []
    for fragments in lists:
        for fragment in fragments:
            if not details or not _continues(details[-1], fragment):
                details.append(dict(fragment))
                continue
            last = details[-1]
            for name, value in fragment.items():
                if name in _FIELDS_IN_PIECES and value is not None:
                    last[name] = as_text(last.get(name)) + value
                elif value is not None or name not in last:
                    last[name] = value
    return details


def _continues(detail: Json, fragment: Json) -> bool:
    """A signature ends an entry, and encrypted data comes whole."""
    if not detail or detail.get("signature") or "data" in fragment:
        return False
    return detail.get("type") == fragment.get("type") and detail.get("index") == fragment.get("index")


def _texts(detail: Json) -> dict[str, str]:
    return {name: detail[name] for name in _TEXT_FIELDS if detail.get(name) and isinstance(detail[name], str)}
