"""The fast way to read chat's calls and results gives what the full reader does, errors included."""

import pytest

from gateway.dialects import CallParams
from gateway.dialects.chat.plain_messages import plain_parts
from gateway.dialects.common.json_values import encode
from gateway.dialects.common.toolset import Toolset
from gateway.dialects.translation import TranslationTarget, Untranslatable
from gateway.dialects.translation.request import translate_request
from middleware.messages import Text, ToolResult, ToolUse

CALL = {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{}"}}
CALLING = {"role": "assistant", "content": "Reading.", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "é"}


def variants(fields, **others):
    """Returns `fields` as they are, and with each of the other values in its field."""
    return [fields] + [fields | {name: value} for name, values in others.items() for value in values]


MARKS = [{"type": "ephemeral"}]
CONTENTS = [None, "", 0, 1, [{"type": "text", "text": "Hi."}]]
FUNCTIONS = variants(CALL["function"], name=["odd.name", "n" * 2000, 1], arguments=["", "{", {"a": 1}, None])
CALLS = variants(CALL, id=["b", "", 1], function=[*FUNCTIONS, None], cache_control=MARKS, odd=[1])
CALL_LISTS = [None, [], "a", [1], *([call] for call in CALLS), *([CALL, call] for call in CALLS)]
MESSAGES = [
    *variants(CALLING, content=CONTENTS, tool_calls=CALL_LISTS, cache_control=MARKS, name=["Ann"]),
    *variants(RESULT, content=CONTENTS, tool_call_id=["b", 1], cache_control=MARKS, name=["read"]),
    {"role": "tool", "content": "Hi.", "name": "read"},
]


def translated(messages, dialect):
    body = encode({"messages": messages})
    try:
        result = translate_request(
            body, CallParams("m", False, 9), "chat", TranslationTarget(dialect, "m", 9)
        )
    except Untranslatable as error:
        return str(error)
    return result.request.body, result.dropped


def for_the_full_reader(messages):
    """A field that is null changes nothing, but that its message is no longer plain."""
    padded = [message | {"unknown": None, "also_unknown": None} for message in messages]
    assert not any(plain_parts(message, Toolset()) for message in padded)
    return padded


def test_a_call_and_its_result_are_plain():
    assert plain_parts(CALLING, Toolset()) == (Text("Reading."), ToolUse("a", "read", "{}"))
    assert plain_parts(RESULT, Toolset()) == (ToolResult("a", "é"),)


@pytest.mark.parametrize("dialect", ["messages", "responses"])
def test_each_variant_is_read_as_the_full_reader_does(dialect):
    for message in MESSAGES:
        history = [CALLING, message, RESULT]
        assert translated(history, dialect) == translated(for_the_full_reader(history), dialect)
