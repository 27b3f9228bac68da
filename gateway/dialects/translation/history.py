"""Regroups a client's history into the shape that every dialect takes.

One step of the model's, or its results, may come as several messages, and must go on as one. Nothing
may come between a call and its result.
"""

from gateway.dialects.common.json_values import PARAGRAPH
from gateway.dialects.common.prompt import SystemMessage
from middleware.messages import Message, Part, Text


def regrouped(
    history: list[Message | SystemMessage], *, joins_texts: bool = True
) -> list[Message | SystemMessage]:
    """Merges each run of the assistant's messages, or of results. System messages wait for a gap.

    Texts that stand together become one, unless the target takes them apart, each with its cache mark.
    """
    grouped: list[Message | SystemMessage] = []
    run: list[Message] = []
    waiting: list[SystemMessage] = []
    for message in history:
        if not isinstance(message, Message):
            waiting.append(message)
            continue
        if run and (message.role == "user" or message.role != run[0].role):
            grouped.append(_merged(run, joins_texts))
            run = []
            if waiting and message.role != "tool":
                grouped += waiting
                waiting = []
        run.append(message)
    if run:
        grouped.append(_merged(run, joins_texts))
    return [*grouped, *waiting]


def _merged(run: list[Message], joins_texts: bool) -> Message:
    first = run[0]
    if len(run) == 1 and len(first.parts) == 1:
        return first
    parts: list[Part] = []
    for message in run:
        parts += message.parts
    return Message(first.role, _with_texts_joined(parts) if joins_texts else tuple(parts), first.dialect)


def _with_texts_joined(parts: list[Part]) -> tuple[Part, ...]:
    """Many servers take only a string. Empty texts are left out, unless there is nothing else."""
    joined: list[Part] = []
    texts: list[str] = []
    for part in parts:
        if isinstance(part, Text):
            if part.text:
                texts.append(part.text)
            continue
        if texts:
            joined.append(Text(PARAGRAPH.join(texts)))
            texts = []
        joined.append(part)
    if texts:
        joined.append(Text(PARAGRAPH.join(texts)))
    return tuple(joined or parts[:1])
