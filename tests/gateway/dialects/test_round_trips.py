"""Properties of translation, on requests and replies that are made up for them."""

import json
from contextlib import suppress
from itertools import permutations

import pytest
from anthropic.types import Message
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from gateway.dialects import CONVERSATION_DIALECTS, sse
from gateway.dialects.common.reply import ModelReply
from gateway.dialects.translation import Translation, TranslationTarget, Unreadable, Untranslatable
from middleware import Refusal, Request, Usage
from tests.support import wire
from tests.support.agents import _chat, _messages, _responses

in_six_directions = pytest.mark.parametrize("client, spoken", list(permutations(wire.DIALECTS, 2)))
quick = settings(max_examples=40)
TEXT = st.text(st.sampled_from('ab "\\\né😀{}'), max_size=8).map("x{}".format)
NAME = st.from_regex(r"[a-z_]{1,8}", fullmatch=True)
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(0.1) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
CALLS = st.lists(st.tuples(NAME, st.dictionaries(TEXT, VALUE, max_size=2)), max_size=3)
IMAGE = st.sampled_from([None, "data:image/png;base64,AAAA", "https://example.org/a.png"])
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string"}},
    "required": ["a"],
    "additionalProperties": False,
}
TALK = st.fixed_dictionaries(
    {
        "system": st.none() | TEXT,
        "first": st.tuples(TEXT, IMAGE),
        "steps": st.lists(st.tuples(TEXT, CALLS, TEXT), max_size=3),
        "tools": st.dictionaries(NAME, st.tuples(TEXT, st.booleans()), min_size=1, max_size=3),
        "choice": st.sampled_from(["auto", "none", "required", "named"]),
        "serial": st.booleans(),
        "structured": st.booleans(),
        "effort": st.sampled_from([None, "low", "high"]),
        "cap": st.integers(16, 9_999),
    }
)


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def in_chat(talk):
    text, url = talk["first"]
    first = (
        [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}] if url else text
    )
    messages = [{"role": "system", "content": talk["system"]}] * bool(talk["system"])
    messages.append({"role": "user", "content": first})
    for step, (said, uses, answered) in enumerate(talk["steps"]):
        made = [
            {"id": f"c{step}{n}", "type": "function", "function": {"name": name, "arguments": compact(given)}}
            for n, (name, given) in enumerate(uses)
        ]
        messages.append({"role": "assistant", "content": said, **({"tool_calls": made} if made else {})})
        messages += [{"role": "tool", "tool_call_id": each["id"], "content": answered} for each in made]
        messages.append({"role": "user", "content": answered})
    named = {"type": "function", "function": {"name": min(talk["tools"])}}
    form = {"type": "json_schema", "json_schema": {"name": "response", "schema": SCHEMA, "strict": True}}
    return {
        "messages": messages,
        "max_tokens": talk["cap"],
        "tools": [{"type": "function", "function": each} for each in functions(talk, "parameters")],
        "tool_choice": named if talk["choice"] == "named" else talk["choice"],
        "parallel_tool_calls": False if is_serial(talk) else None,
        "response_format": form if talk["structured"] else None,
        "reasoning_effort": talk["effort"],
    }


def in_responses(talk):
    text, url = talk["first"]
    image = {"type": "input_image", "image_url": url, "detail": "auto"}
    items = [{"role": "developer", "content": talk["system"]}] * bool(talk["system"])
    items += [{"role": "user", "content": [image, {"type": "input_text", "text": text}] if url else text}]
    for step, (said, uses, answered) in enumerate(talk["steps"]):
        content = [{"type": "output_text", "text": said, "annotations": []}]
        made = [
            {"type": "function_call", "call_id": f"c{step}{n}", "name": name, "arguments": compact(given)}
            for n, (name, given) in enumerate(uses)
        ]
        items += [{"type": "message", "role": "assistant", "content": content}, *made]
        items += [
            {"type": "function_call_output", "call_id": each["call_id"], "output": answered} for each in made
        ]
        items.append({"role": "user", "content": answered})
    form = {"type": "json_schema", "name": "response", "schema": SCHEMA, "strict": True}
    return {
        "input": items,
        "max_output_tokens": talk["cap"],
        "store": False,
        "tools": [{"type": "function", "strict": False} | each for each in functions(talk, "parameters")],
        "tool_choice": {"type": "function", "name": min(talk["tools"])}
        if talk["choice"] == "named"
        else talk["choice"],
        "parallel_tool_calls": False if is_serial(talk) else None,
        "text": {"format": form} if talk["structured"] else None,
        "reasoning": talk["effort"] and {"effort": talk["effort"], "summary": "auto"},
        "include": talk["effort"] and ["reasoning.encrypted_content"],
    }


def in_messages(talk):
    text, url = talk["first"]
    inline = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    source = inline if str(url).startswith("data:") else {"type": "url", "url": url}
    first = [{"type": "image", "source": source}] * bool(url) + [{"type": "text", "text": text}]
    messages = [{"role": "user", "content": first}]
    for step, (said, uses, answered) in enumerate(talk["steps"]):
        made = [
            {"type": "tool_use", "id": f"c{step}{n}", "name": name, "input": given}
            for n, (name, given) in enumerate(uses)
        ]
        results = [{"type": "tool_result", "tool_use_id": each["id"], "content": answered} for each in made]
        messages.append({"role": "assistant", "content": [{"type": "text", "text": said}, *made]})
        messages.append({"role": "user", "content": [*results, {"type": "text", "text": answered}]})
    choices = {"required": {"type": "any"}, "named": {"type": "tool", "name": min(talk["tools"])}}
    config = {
        "effort": talk["effort"],
        "format": talk["structured"] and {"type": "json_schema", "schema": SCHEMA},
    }
    thinks = talk["effort"] and talk["choice"] not in choices
    return {
        "system": talk["system"],
        "messages": messages,
        "max_tokens": talk["cap"],
        "tools": functions(talk, "input_schema"),
        "tool_choice": choices.get(talk["choice"], {"type": talk["choice"]})
        | ({"disable_parallel_tool_use": True} if is_serial(talk) else {}),
        "output_config": {name: value for name, value in config.items() if value} or None,
        "thinking": {"type": "adaptive", "display": "summarized"} if thinks else None,
    }


def functions(talk, schema):
    return [
        {"name": name, "description": text, schema: SCHEMA, **({"strict": True} if strict else {})}
        for name, (text, strict) in talk["tools"].items()
    ]


def is_serial(talk):
    return talk["serial"] and talk["choice"] != "none"


def request_in(dialect, talk):
    # Where a tool is forced, Messages can't think.
    talk = talk | {"effort": None} if talk["choice"] in ("required", "named") else talk
    fields = {"chat": in_chat, "responses": in_responses, "messages": in_messages}[dialect](talk)
    return {"model": "m"} | {name: value for name, value in fields.items() if value is not None}


def translation_of(body, client, spoken):
    request = Request(json.dumps(body).encode())
    return Translation(
        request.body,
        CONVERSATION_DIALECTS[client].params(request),
        client,
        TranslationTarget(spoken, "m", 32_000),
    )


@pytest.mark.slow
@in_six_directions
@quick
@given(talk=TALK)
def test_what_both_dialects_can_say_arrives_as_the_other_says_it_and_comes_back(client, spoken, talk):
    there = json.loads(translation_of(request_in(client, talk), client, spoken).take_request().body)
    assert there == request_in(spoken, talk)
    assert json.loads(translation_of(there, spoken, client).take_request().body) == request_in(client, talk)


def replies(dialect, text, uses, thinks, cut_off):
    uses = [(f"c{n}", name, compact(given)) for n, (name, given) in enumerate(uses)]
    build = {"chat": _chat, "responses": _responses, "messages": _messages}[dialect]
    return build(text, uses, thinks, wire.usage(dialect, wire.USUAL), cut_off)


def reader_of(dialect, whole=None):
    reader = CONVERSATION_DIALECTS[dialect].reply_reader(ModelReply())
    if whole is not None:
        reader.read_whole(json.dumps(whole).encode())
    return reader


def gist(reader):
    message = reader.message()
    thoughts = "".join(part.text for part in message.parts if hasattr(part, "source"))
    return message.text, [(use.id, use.name, use.parsed()) for use in message.calls], thoughts, message.finish


@pytest.mark.slow
@in_six_directions
@quick
@given(text=st.just("") | TEXT, uses=CALLS, thinks=st.booleans(), cut_off=st.booleans())
def test_a_translated_stream_assembles_to_the_translated_whole_reply(
    client, spoken, text, uses, thinks, cut_off
):
    whole, events = replies(spoken, text, uses, thinks, cut_off)
    at_once, streamed = (
        translation_of(wire.request(client, stream=each), client, spoken) for each in (False, True)
    )
    at_once.read_whole(json.dumps(whole).encode())
    at_once.finish(Usage(10, 20))
    expected = json.loads(at_once.whole())
    {"chat": ChatCompletion, "responses": Response, "messages": Message}[client].model_validate(expected)

    sent = [each for event in events for each in streamed.read_event(json.dumps(event).encode(), None)]
    reader = reader_of(client)
    for event in (*sent, *streamed.finish(Usage(10, 20)), *streamed.ending()):
        _, data = sse.parse(event)
        if data != b"[DONE]":
            reader.read_event(data)
    assert gist(reader) == gist(reader_of(client, expected)) == gist(reader_of(spoken, whole))


def spoiled(node, steps, junk):
    if not steps or not node or not isinstance(node, dict | list):
        return junk
    place = list(node if isinstance(node, dict) else range(len(node)))[steps[0] % len(node)]
    copy = node.copy()
    copy[place] = spoiled(node[place], steps[1:], junk)
    return copy


@pytest.mark.slow
@in_six_directions
@settings(max_examples=100)
@given(talk=TALK, steps=st.lists(st.integers(0, 20), min_size=1, max_size=5), junk=VALUE)
def test_any_odd_shape_is_translated_or_refused_and_never_a_crash(client, spoken, talk, steps, junk):
    with suppress(Untranslatable, Refusal):
        assert translation_of(spoiled(request_in(client, talk), steps, junk), client, spoken).take_request()
    translation = translation_of(wire.request(client, stream=True), client, spoken)
    with suppress(Unreadable):
        for event in spoiled(replies(spoken, "Hi", [("f", {"a": 1})], True, False)[1], steps, junk):
            translation.read_event(json.dumps(event).encode(), None)
        translation.finish(Usage())
        assert translation.ending()
