"""Where the texts are in a model call's JSON, and how to rewrite them in place.

A walk is a function that goes over a parsed document and adds the texts that it finds to a `Texts`. To check
a document, it is walked once. To rewrite it, it may be parsed again, with positions, and walked again, so a
walk must find the same nodes in the same order each time.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from middleware.guardrails.json_text import Located, compact, located_strings, parse, parse_located, rewritten
from middleware.guardrails.verdict import CheckFailed, Edit, Subject, edited

Channel = tuple[object, ...]
"""Names one text that a stream sends in pieces, such as one block of one choice."""


class Texts:
    """What a walk finds in one JSON document. `subjects`, `nodes` and `channels` are parallel lists."""

    # A walk sets these two. They are defaults on the class for speed, since each event has a `Texts`.
    repeated = False
    """Whether it has its texts in another form too, such as log probabilities, which no edit would reach."""
    failed = False
    """Whether it is an event that ends its stream as a failure."""

    root: Any = None
    """The parsed document, if `texts_in` has parsed it."""

    def __init__(self) -> None:
        self.subjects: list[Subject] = []
        self.nodes: list[Any] = []
        self.channels: list[Channel | None] = []
        self.closed: list[Channel] = []
        """Prefixes of the channels that have no more pieces to come."""

    def add(
        self, node: Any, role: str, kind: str = "text", tool: str = "", channel: Channel | None = None
    ) -> None:
        """Add a node as one text, or with `channel` as the next piece of one.

        A node that is not a string is shown as JSON. None stands for a call that has no arguments yet.
        """
        if isinstance(node, str):
            text = node
        elif node is None:
            text = ""
        else:
            text = compact(node)
        self.subjects.append(Subject(text, role, kind, tool))
        self.nodes.append(node)
        self.channels.append(channel)


Walk = Callable[[Texts, Any], None]
"""Adds the texts of a parsed document, finding the same nodes in the same order each time."""


def texts_in(document: str, walk: Walk) -> Texts:
    """Parse and walk a document. Raises `ValueError` or `RecursionError` if it can't be read."""
    texts = Texts()
    texts.root = parse(document)
    walk(texts, texts.root)
    return texts


def with_edits(
    document: str, walk: Walk, edits: Mapping[int, Sequence[Edit]], found: Texts | None = None
) -> str:
    """The document with its texts edited, and every other character kept.

    `edits` is keyed by the index of the subject in what `texts_in` found. Passing that as `found` saves time.
    Raises `CheckFailed` if the edits can't be made.
    """
    nodes = None
    if found is not None:
        nodes = located_strings(document, found.root, [found.nodes[index] for index in edits])
    if found is None or nodes is None:
        found = Texts()
        walk(found, parse_located(document))
        nodes = [found.nodes[index] for index in edits]
    if found.repeated:
        raise CheckFailed(
            "the reply repeats its text as log probabilities or audio, which can't be rewritten"
        )
    document_edits = []
    for node, text_edits in zip(nodes, edits.values(), strict=True):
        if not isinstance(node, Located):
            raise CheckFailed("the call has no arguments to rewrite")
        document_edits.append(rewritten(document, node, text_edits))
    return edited(document, sorted(document_edits))


def to_bytes(document: str) -> bytes:
    """JSON as UTF-8. A lone surrogate can only be inside a string, where this makes an escape of it."""
    return document.encode(errors="backslashreplace")


class TextLocator:
    """The walks for one dialect. A host that speaks dialects has a subclass for each.

    This default knows none: every string of a body is a text, and a stream's events are the pieces of one.
    """

    filler: Any = None
    """An event that says nothing, to keep a silent stream's reader waiting. None if there is none."""

    walks_parts_apart = False
    """Whether `request` finds the same texts and roles in a top-level field, or in an entry of one that is a
    list, if the body has nothing else. Only the name of a result's tool may be unknown then."""

    def request(self, texts: Texts, body: Any) -> None:
        """The walk for a request's body."""
        for name, value in body.items():
            if name != "model":
                every_string(texts, value, "user")

    def reply(self, texts: Texts, body: Any) -> None:
        """The walk for the body of an unstreamed reply."""
        every_string(texts, body, "assistant")

    def stream(self) -> Walk:
        """Return a walk for the events of one stream, in order. It may remember earlier events."""
        return _add_as_a_piece

    def document_of(self, event: Any) -> str | None:
        """The JSON that an event carries, or None if it has none."""
        if isinstance(event, bytes):
            return compact(event.decode(errors="replace"))
        return compact(event)

    def event_with(self, event: Any, document: str) -> Any:
        """An event like `event` that carries `document` in place of its own."""
        if isinstance(event, bytes):
            return to_bytes(parse(document))
        return parse(document)


def every_string(texts: Texts, node: Any, role: str) -> None:
    """Add each string value at any depth of `node` as a text."""
    if isinstance(node, str):
        texts.add(node, role)
    elif isinstance(node, dict):
        for value in node.values():
            every_string(texts, value, role)
    elif isinstance(node, list):
        for item in node:
            every_string(texts, item, role)


def _add_as_a_piece(texts: Texts, piece: Any) -> None:
    texts.add(piece, "assistant", channel=())
