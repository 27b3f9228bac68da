"""What a client is told of a reply's end, its errors and its waits, and what it needs to send back."""

import json

import pytest

from gateway.dialects import sse
from gateway.dialects.profiles.replies import ending_of
from gateway.proxy import adapter
from tests.support import wire
from tests.support.agents import hosting, turn
from tests.support.gateway import NO_RETRY
from tests.support.oversight import SECRET, guarded
from tests.support.provider import answer, reply, stream

streamed_or_not = pytest.mark.parametrize("streams", [False, True])
TOO_LONG = [
    (
        400,
        {"error": {"message": "The input (9 tokens) is longer than the model's context length (8 tokens)."}},
    ),
    (
        400,
        [{"error": {"message": "The input token count (9) exceeds the maximum number of tokens allowed."}}],
    ),
    (400, {"object": "error", "message": "This model's maximum prompt length is 8.", "code": 400}),
    (400, {"error": {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}}}),
    (400, {"message": "too many tokens: the prompt has 9, and the limit is 8"}),
    (413, b"Input is too long for requested model."),
    (500, {"error": {"message": "the request exceeds the available context size", "code": 500}}),
]
PATCH = '*** Begin Patch\n*** Add File: a\n+{"b"}\n*** End Patch'
SIGNED = {"type": "reasoning.text", "text": "Let me think.", "signature": "c2ln", "format": "f", "index": 0}
ENCRYPTED = {"type": "reasoning.encrypted", "data": "ZW5j", "id": "c", "format": "f", "index": 1}
CALL = {"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.fixture
def speaking(start):
    async def speaking(dialect, **config):
        return await start(provider={"dialects": [dialect]}, **{"stack": NO_RETRY} | config)

    return speaking


def chat_reply(message, **ending):
    return reply(wire.whole("chat") | {"choices": [{"message": message, "finish_reason": "stop", **ending}]})


def chat_stream(*deltas, finish="stop"):
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish}]
    return stream(*(wire.event({"choices": [each]}, named=False) for each in choices), b"data: [DONE]\n\n")


def events_in(response):
    parsed = map(sse.parse, sse.Framer().feed(response.body))
    return [json.loads(data) for _, data in parsed if sse.is_object(data)]


def output_of(response, streams):
    return (events_in(response)[-1]["response"] if streams else response.json)["output"]


@pytest.mark.parametrize(
    ("ending", "reasons"),
    [
        ("", ["stop", "STOP", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls"]),
        ("failure", ["error", "network_error", "function_call_filter: MALFORMED_FUNCTION_CALL", "timeout"]),
        ("failure", ["OTHER", "UNEXPECTED_TOOL_CALL", "engine_overloaded", "cancelled"]),
        ("refusal", ["content_filter: OTHER", "SAFETY", "RECITATION", "guardrail_intervened", "SPII"]),
        ("max_tokens", ["length", "MAX_TOKENS", "server_timeout", "token_limit", "repetition"]),
        ("unfinished", ["pause_turn", "compaction"]),
    ],
)
def test_what_finish_reasons_mean(ending, reasons):
    assert {reason: ending_of(reason) for reason in reasons} == dict.fromkeys(reasons, ending)


async def test_a_failure_behind_stop_is_a_failure(speaking, provider):
    gateway = await speaking("chat")
    provider.will(chat_reply({"content": ""}, native_finish_reason="MALFORMED_FUNCTION_CALL"))
    assert (await gateway.call("responses")).status == 502


async def test_a_paused_turn_is_no_normal_end(speaking, provider):
    gateway = await speaking("messages")
    provider.otherwise = reply(wire.whole("messages") | {"stop_reason": "pause_turn"})
    assert (await gateway.call("chat")).json["choices"][0]["finish_reason"] == "length"
    assert (await gateway.call("responses")).json["status"] == "incomplete"


@pytest.mark.slow
@pytest.mark.parametrize("spoken", wire.DIALECTS)
async def test_every_wording_of_a_long_prompt_becomes_the_clients_own(speaking, provider, spoken):
    gateway = await speaking(spoken)
    for status, body in TOO_LONG:
        provider.otherwise = reply(body, status)
        codex = await gateway.call("responses", stream=True)
        claude = await gateway.call("messages", stream=True)
        assert (codex.status, codex.code) == (400, "context_length_exceeded")
        assert (claude.status, claude.json["error"]["type"]) == (400, "invalid_request_error")
        assert claude.message.startswith("prompt is too long")


@pytest.mark.parametrize(
    ("dialect", "status", "error"),
    [
        ("messages", 400, {"message": "prompt is too long: 9 tokens > 8 maximum"}),
        ("messages", 400, {"message": "input length and `max_tokens` exceed context limit: 7 + 2 > 8"}),
        ("responses", 400, {"message": "It exceeds the context window.", "code": "context_length_exceeded"}),
        ("embeddings", 400, {"message": "This model's maximum context length is 8 tokens."}),
        ("chat", 429, {"message": "Slow down, or reduce the length of the messages."}),
    ],
)
async def test_an_error_that_needs_no_rewording_passes_as_it_came(start, provider, dialect, status, error):
    gateway = await start(stack=NO_RETRY)
    body = json.dumps({"error": error}).encode()
    provider.will(reply(body, status))
    assert (await gateway.call(dialect)).body == body


async def test_a_long_prompt_is_known_inside_a_stream(speaking, provider):
    gateway = await speaking("responses")
    error = {"code": "server_error", "message": "It is longer than the model's context length."}
    failed = wire.event({"type": "response.failed", "response": {"error": error}})
    provider.otherwise = stream(wire.events("responses")[0], failed)
    _, last = events_in(await gateway.call("responses", stream=True))
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    claude = await gateway.call("messages", stream=True)
    assert (claude.status, claude.message.startswith("prompt is too long")) == (400, True)


@pytest.mark.slow
@streamed_or_not
async def test_free_text_arrives_however_it_is_written_unless_cut_off(speaking, provider, streams):
    gateway = await speaking("chat")
    as_json = json.dumps({"input": PATCH})
    for arguments, finish, expected in [
        (PATCH, "tool_calls", PATCH),
        (json.dumps(PATCH), "tool_calls", PATCH),
        (as_json.replace("\\n", "\n"), "tool_calls", PATCH),
        (PATCH[:20], "length", ""),
        (as_json[:20], "tool_calls", ""),
    ]:
        message = {"tool_calls": [CALL | {"function": {"name": "apply_patch", "arguments": arguments}}]}
        provider.will(
            chat_stream(message, finish=finish) if streams else chat_reply(message, finish_reason=finish)
        )
        got = await gateway.call(
            "responses", stream=streams, tools=[{"type": "custom", "name": "apply_patch"}]
        )
        [item] = output_of(got, streams)
        assert (item["input"], item["status"]) == (expected, "completed" if expected else "incomplete")


@pytest.mark.parametrize(
    ("action", "streams", "calls"),
    [
        (answer(), True, 1),
        (reply(wire.whole("chat") | {"choices": []}), False, 2),
        (chat_reply({"content": "Half"}, finish_reason="error"), False, 2),
        (chat_stream({"content": "Half"}, finish="error"), True, 2),
        (stream(wire.event({"choices": []}, named=False), b"data: [DONE]\n\n"), True, 2),
    ],
)
async def test_a_reply_that_is_empty_or_failed_is_not_cached(start, provider, action, streams, calls):
    gateway = await start(stack=["metrics", "cache", *NO_RETRY[1:]])
    provider.otherwise = action
    for _ in range(2):
        await gateway.call(temperature=0, stream=streams)
    assert len(provider.seen) == calls


@pytest.mark.slow
@pytest.mark.usefixtures("agent_setup")
@pytest.mark.parametrize("listed", [False, True])
async def test_an_item_without_its_last_event_arrives_once(speaking, provider, listed):
    gateway = await speaking("responses", **hosting(dialect="responses"))
    first = wire.whole("responses")["output"][0]
    second = wire.whole("responses", name="2", words=["!"])["output"][0]
    done = {"type": "response.output_item.done", "output_index": 1, "item": second}
    response = wire.whole("responses") | {"output": [first, second] if listed else []}
    completed = {"type": "response.completed", "response": response}
    provider.otherwise = stream(*wire.events("responses")[:-2], wire.event(done), wire.event(completed))
    assert await gateway.sdk_text("messages", stream=True) == wire.TEXT + "!"
    assert (await turn(gateway, stream=True))["output"] == wire.TEXT + "!"


@pytest.mark.slow
async def test_pings_become_events_that_the_sdk_takes(speaking, provider):
    gateway = await speaking("messages")
    events = wire.events("messages")
    provider.otherwise = stream(*events[:3], wire.event({"type": "ping"}), b": wait\n\n", *events[3:])
    kinds = [event["type"] for event in events_in(await gateway.call("responses", stream=True))]
    assert kinds.count("response.in_progress") == 3
    async with gateway.openai() as sdk, sdk.responses.stream(model="m", input="Hi") as got:
        assert (await got.get_final_response()).output_text == wire.TEXT


@pytest.mark.parametrize("client", ["responses", "messages"])
async def test_a_ping_inside_a_secret_does_not_hide_it_from_a_guardrail(speaking, provider, client):
    gateway = await speaking("chat", **guarded(action="redact", stream="window"))
    events = wire.events("chat", words=["It is " + SECRET[:8], SECRET[8:] + " today."])
    provider.will(stream(*events[:2], b": wait\n\n", *events[2:]))
    body = (await gateway.call(client, stream=True)).body.decode()
    assert ("today" in body, SECRET[:8] in body, SECRET[8:] in body) == (True, False, False)


async def test_output_that_cannot_be_passed_on_yet_keeps_the_client_waiting(speaking, provider, monkeypatch):
    monkeypatch.setattr(adapter, "_MAX_QUIET_SECONDS", 0)
    gateway = await speaking("chat")
    pieces = [{"tool_calls": [CALL | {"function": {"name": "f", "arguments": text}}]} for text in "abc"]
    provider.will(chat_stream(*pieces))
    got = await gateway.call("responses", stream=True, tools=[{"type": "custom", "name": "f"}])
    assert [event["type"] for event in events_in(got)].count("response.in_progress") >= 3


async def test_a_translated_message_start_has_the_estimate_of_the_prompt(speaking):
    gateway = await speaking("chat")
    events = events_in(await gateway.call("messages", stream=True, prompt="word " * 800))
    assert 800 < events[0]["message"]["usage"]["input_tokens"] < 1_300
    assert events[-2]["usage"]["input_tokens"] == wire.USUAL.fresh


async def test_a_translated_message_names_the_model_that_was_asked_for(speaking):
    gateway = await speaking("chat")
    assert (await gateway.call("messages", model="alias")).json["model"] == "alias"


@pytest.mark.slow
@streamed_or_not
@pytest.mark.parametrize("text_field", [{}, {"reasoning": SIGNED["text"]}])
async def test_reasoning_details_return_unchanged(speaking, provider, streams, text_field):
    gateway = await speaking("chat")
    message = {"reasoning_details": [SIGNED, ENCRYPTED], "content": "So.", "tool_calls": [CALL], **text_field}
    deltas = [
        {"reasoning_details": [SIGNED | {"signature": None}], **text_field},
        {"content": "So."},
        {"reasoning_details": [SIGNED | {"text": ""}]},
        {"reasoning_details": [ENCRYPTED], "tool_calls": [CALL]},
    ]
    provider.will(chat_stream(*deltas) if streams else chat_reply(message))
    output = output_of(await gateway.call("responses", stream=streams), streams)
    assert output[0]["summary"][0]["text"] == SIGNED["text"]
    result = {"type": "function_call_output", "call_id": "c", "output": "ok"}
    await gateway.call("responses", prompt=[{"role": "user", "content": "Hi"}, *output, result])
    sent = provider.seen[1].json["messages"][1]
    assert sent["reasoning_details"] == [SIGNED, ENCRYPTED]
    assert sent.get("reasoning") == text_field.get("reasoning")


@pytest.mark.parametrize(
    ("words", "text", "sequence"),
    [
        (["a <", "b></bl", "ock> c", " d"], "a <b>", "</block>"),
        (["a END </block>"], "a ", "END"),
        (["a </bl"], "a </bl", None),
    ],
)
async def test_text_is_cut_at_a_stop_sequence_that_the_target_cannot_take(
    speaking, provider, words, text, sequence
):
    gateway = await speaking("responses")
    provider.otherwise = answer(words=words)
    ending = {"stop_reason": "stop_sequence" if sequence else "end_turn", "stop_sequence": sequence}
    asked = {"stop_sequences": ["</block>", "END"]}
    whole = (await gateway.call("messages", **asked)).json
    assert (whole["content"][0]["text"], whole | ending) == (text, whole)
    events = events_in(await gateway.call("messages", stream=True, **asked))
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == text
    assert (events[-2]["delta"], events[-2]["usage"]["output_tokens"]) == (ending, wire.USUAL.output)


async def test_a_sub_agents_task_is_marked_as_plain_text(speaking, provider):
    gateway = await speaking("chat")
    provider.will(answer(tool=("collaboration__spawn_agent", {})))
    tools = [
        {"type": "namespace", "name": "collaboration", "tools": [{"type": "function", "name": "spawn_agent"}]}
    ]
    assert (await gateway.call("responses", tools=tools)).json["output"][0]["encrypted_function_args"] == []


@streamed_or_not
async def test_a_translated_text_has_a_phase(speaking, provider, streams):
    gateway = await speaking("chat")
    for message, phase in [({"tool_calls": [CALL]}, "commentary"), ({}, "final_answer")]:
        provider.will((chat_stream if streams else chat_reply)({"content": "So.", **message}))
        assert output_of(await gateway.call("responses", stream=streams), streams)[0]["phase"] == phase


@pytest.mark.parametrize("spoken", wire.DIALECTS)
async def test_a_named_event_that_is_not_json_is_passed_on(speaking, provider, spoken):
    gateway = await speaking(spoken)
    events = wire.events(spoken, with_usage=False)
    events.insert(3, b"event: heartbeat\ndata: still here\n\n")
    provider.otherwise = stream(*events)
    assert (await gateway.call(spoken, stream=True)).body == b"".join(events)
    assert await gateway.sdk_text("messages" if spoken == "chat" else "chat", stream=True) == wire.TEXT


@streamed_or_not
async def test_an_end_for_a_call_that_never_came_is_a_failure(speaking, provider, streams):
    gateway = await speaking("chat")
    whole = chat_reply({"content": None}, finish_reason="tool_calls")
    provider.will(chat_stream(finish="tool_calls") if streams else whole)
    body = (await gateway.call("messages", stream=streams)).body
    assert (b"and sent none" in body, b"end_turn" in body) == (True, False)
