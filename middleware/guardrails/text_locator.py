"""Where the texts are in a model call. A host that speaks dialects knows better than the default here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from middleware.guardrails.json_text import compact, parse, parse_located, rewritten
from middleware.guardrails.verdict import CheckFailed, Edit, Subject, edited

Channel = tuple[object, ...]
"""Names one text that a stream sends in pieces."""


class Texts:
    """What a walk finds in one JSON document. The three lists are in step."""

    repeated = False
    """Whether it has its texts in another form too, such as log probabilities, which no edit would reach."""
    failed = False
    """Whether it is an event that ends its stream as a failure."""

    def __init__(self) -> None:
        self.subjects: list[Subject] = []
        self.nodes: list[Any] = []
        self.channels: list[Channel | None] = []
        self.closed: list[Channel] = []
        """The beginnings of the names of channels that have no more to come."""

    def add(
        self, node: Any, role: str, kind: str = "text", tool: str = "", channel: Channel | None = None
    ) -> None:
        """A node of None stands for a call that has no arguments yet."""
        text = node if isinstance(node, str) else "" if node is None else compact(node)
        self.subjects.append(Subject(text, role, kind, tool))
        self.nodes.append(node)
        self.channels.append(channel)


Walk = Callable[[Texts, Any], None]
"""Finds the same nodes in the same order each time that it is given a document."""


def texts_in(document: str, walk: Walk) -> Texts:
    walk(texts := Texts(), parse(document))
    return texts


def with_edits(document: str, walk: Walk, edits: Mapping[int, Sequence[Edit]]) -> str:
    """`edits` are by the places of the subjects."""
    walk(texts := Texts(), parse_located(document))
    if texts.repeated:
        raise CheckFailed(
            "the reply repeats its text as log probabilities or audio, which can't be rewritten"
        )
    if not all(hasattr(texts.nodes[place], "start") for place in edits):
        raise CheckFailed("the call has no arguments to rewrite")
    return edited(document, sorted(rewritten(document, texts.nodes[place], edits[place]) for place in edits))


def to_bytes(document: str) -> bytes:
    """Half an emoji can only be inside a string, where this makes an escape of it."""
    return document.encode(errors="backslashreplace")


class TextLocator:
    """Every string of a body is a text, and a stream's events are the pieces of one."""

    filler: Any = None
    """An event that says nothing, to keep a silent stream's reader waiting."""

    def request(self, texts: Texts, body: Any) -> None:
        every_string(texts, [value for name, value in body.items() if name != "model"], "user")

    def reply(self, texts: Texts, body: Any) -> None:
        every_string(texts, body, "assistant")

    def stream(self) -> Walk:
        """For the events of one stream, in order."""
        return lambda texts, piece: texts.add(piece, "assistant", channel=())

    def document_of(self, event: Any) -> str | None:
        return compact(event.decode(errors="replace") if isinstance(event, bytes) else event)

    def event_with(self, event: Any, document: str) -> Any:
        return to_bytes(parse(document)) if isinstance(event, bytes) else parse(document)


def every_string(texts: Texts, node: Any, role: str) -> None:
    if isinstance(node, str):
        texts.add(node, role)
    elif isinstance(node, dict | list):
        for inner in node.values() if isinstance(node, dict) else node:
            every_string(texts, inner, role)
