"""Regroups a client's history into the shape that every dialect takes.

One step of the model's, or its results, may come as several messages, and must go on as one. Each call
must have one result, and nothing may come between them.
"""

from collections import deque

from msgspec.structs import replace

from gateway.dialects.common.json_values import PARAGRAPH, safe_name
from gateway.dialects.common.losses import Losses
from gateway.dialects.common.prompt import SystemMessage
from middleware.messages import Message, Part, Text, ToolResult, ToolUse

_NO_RESULT = "(This call has no result.)"


def regrouped(
    history: list[Message | SystemMessage], losses: Losses | None = None, *, joins_texts: bool = True
) -> list[Message | SystemMessage]:
    """Merges each run of the assistant's messages, or of results. Other messages wait for a gap.

    Texts that stand together become one, unless the target takes them apart, each with its cache mark.
    """
    losses = losses or Losses()
    grouped: list[Message | SystemMessage] = []
    index = 0
    while index < len(history):
        pair = history[index : index + 2]
        if len(pair) == 2 and _is_one_call_and_its_result(*pair):  # Most steps are, and need no change.
            grouped += pair
            index += 2
            continue
        step = _Step(losses, len(grouped))
        while index < len(history) and step.takes(history[index]):
            step.add(history[index])
            index += 1
        grouped += step.messages()
    if joins_texts:
        for index, entry in enumerate(grouped):
            if isinstance(entry, Message) and len(entry.parts) > 1:
                grouped[index] = _with_texts_joined(entry)
    return grouped


def _is_one_call_and_its_result(said: Message | SystemMessage, answer: Message | SystemMessage) -> bool:
    if not (isinstance(said, Message) and isinstance(answer, Message)):
        return False
    if said.role != "assistant" or answer.role != "tool" or len(answer.parts) != 1:
        return False
    result = answer.parts[0]
    calls = 0
    for part in said.parts:
        if type(part) is ToolUse:
            if not (part.id and type(result) is ToolResult and result.id == part.id):
                return False
            calls += 1
    return calls == 1


class _Step:
    """What the model said at one go, the results of its calls, and all else up to the next time it spoke."""

    def __init__(self, losses: Losses, place: int) -> None:
        self._losses = losses
        self._place = place
        self._said: list[Part] = []
        self._dialect = ""
        self._unanswered: dict[str, deque[str]] = {}
        """For each id that the client gave: the ids under which its calls go on, until each has a result."""
        self._ids_taken: set[str] = set()
        self._results: list[Part] = []
        self._others: list[Message | SystemMessage] = []
        self._is_over = False

    def takes(self, message: Message | SystemMessage) -> bool:
        return not (self._is_over and isinstance(message, Message) and message.role == "assistant")

    def add(self, message: Message | SystemMessage) -> None:
        if isinstance(message, Message) and message.role == "assistant":
            for part in message.parts:
                self._said.append(self._noted(part) if isinstance(part, ToolUse) else part)
            self._dialect = message.dialect
        elif isinstance(message, Message) and message.role == "tool":
            self._add_results(message)
            self._is_over = True
        else:
            self._others.append(message)
            is_aside = isinstance(message, SystemMessage) and self._unanswered  # More calls may follow it.
            self._is_over = self._is_over or not is_aside

    def messages(self) -> list[Message | SystemMessage]:
        missing = [ToolResult(call_id, _NO_RESULT) for ids in self._unanswered.values() for call_id in ids]
        if missing:
            self._losses.drop("call_without_result")
        messages: list[Message | SystemMessage] = []
        if self._said:
            messages.append(Message("assistant", tuple(self._said), self._dialect))
        if self._results or missing:
            messages.append(Message("tool", (*self._results, *missing), self._dialect))
        return messages + self._others

    def _noted(self, call: ToolUse) -> ToolUse:
        """Some servers give their calls no id, or all the same. Such a call gets one by its place."""
        waiting = self._unanswered.setdefault(call.id, deque())
        if not call.id or safe_name(call.id) in self._ids_taken:
            call = replace(call, id=f"call_{self._place}_{len(self._said)}")
        self._ids_taken.add(safe_name(call.id))
        waiting.append(call.id)
        return call

    def _add_results(self, message: Message) -> None:
        """A result that no call of this step waits for is told by the user, with its images and files."""
        strays: list[Part] = []
        kept = self._results
        for part in message.parts:
            if not isinstance(part, ToolResult):
                kept.append(part)
            elif self._unanswered.get(part.id):
                call_id = self._unanswered[part.id].popleft()
                kept = self._results
                kept.append(part if call_id == part.id else replace(part, id=call_id))
            else:
                kept = strays
                call = f"the call {part.id}" if part.id else "a call"
                kept.append(Text(f"[A result of {call}]\n{part.marked}", cache_mark=part.cache_mark))
        if strays:
            self._losses.drop("result_without_call")
            self._others.append(Message("user", tuple(strays)))


def _with_texts_joined(message: Message) -> Message:
    """Many servers take only a string. Empty texts are left out, unless there is nothing else."""
    joined: list[Part] = []
    texts: list[Text] = []
    for part in message.parts:
        if isinstance(part, Text):
            if part.text:
                texts.append(part)
            continue
        if texts:
            joined.append(_joined(texts))
            texts = []
        joined.append(part)
    if texts:
        joined.append(_joined(texts))
    return Message(message.role, tuple(joined or message.parts[:1]), message.dialect)


def _joined(texts: list[Text]) -> Text:
    marks = [text.cache_mark for text in texts if text.cache_mark]
    whole = PARAGRAPH.join([text.text for text in texts])
    return Text(whole, phase=texts[-1].phase, cache_mark=marks[-1] if marks else None)
