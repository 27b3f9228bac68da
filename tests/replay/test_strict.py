"""The providers' rules can refuse, so that a request which passes them shows something."""

import pytest

from tests.support import wire
from tests.support.provider import answer
from tests.support.strict import signed_thinking, strictly, violation
from tests.support.strict.thinking import BINDING_BETA

pytestmark = pytest.mark.slow
OPUS = ("messages", "claude-opus-5-5")
HAIKU = ("messages", "claude-haiku-4-5")
RESPONSES = ("responses", "gpt-6.3-astra")
CHAT = ("chat", "gpt-5-mini")
USER = {"role": "user", "content": "Hi"}
CLOSED = {"type": "object", "properties": {}, "additionalProperties": False}
MARKED = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
CALL = {"id": "c" * 41, "type": "function", "function": {"name": "f", "arguments": "{}"}}


def tool(name="f", **schema):
    return {"name": name, "strict": True, "input_schema": CLOSED | schema}


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def request(dialect, model):
    return wire.request(dialect, model=model) | ({"max_tokens": 100} if dialect == "messages" else {})


@pytest.mark.parametrize(
    ("target", "fields", "said"),
    [
        (OPUS, {"seed": 1}, "seed: Extra inputs"),
        (OPUS, saying({"type": "input_text", "text": "Hi"}), "Input tag 'input_text'"),
        (OPUS, saying({"type": "text", "text": " "}), "non-whitespace"),
        (OPUS, saying({"type": "tool_result", "tool_use_id": "a"}), "unexpected `tool_use_id`"),
        (OPUS, saying(*[MARKED] * 5), "A maximum of 4"),
        (OPUS, {"tools": [tool(f"f{n}") for n in range(21)]}, "Too many strict tools"),
        (OPUS, {"tools": [tool(properties={"n": {"type": "integer", "minimum": 1}})]}, "minimum"),
        (OPUS, {"tools": [tool(properties={"again": {"$ref": "#"}})]}, "Recursive"),
        (OPUS, {"tools": [tool()], "tool_choice": {"type": "any"}}, "tool_choice"),
        (OPUS, {"thinking": {"type": "disabled"}}, "thinking.type.disabled"),
        (OPUS, {"temperature": 0.5}, "temperature"),
        (OPUS, {"metadata": {"user_id": "ann@example.com"}}, "email"),
        (HAIKU, {"output_config": {"effort": "low"}}, "effort"),
        (RESPONSES, {"stop": ["a"]}, "stop: Extra inputs"),
        (RESPONSES, {"temperature": 0.5}, "temperature"),
        (
            RESPONSES,
            {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
            "No tool call",
        ),
        (CHAT, {"messages": [USER, {"role": "assistant", "tool_calls": [CALL]}]}, "tool_calls.id"),
        (CHAT, saying({"type": "file", "file": {"filename": "a.pdf", "file_data": "AAAA"}}), "file data"),
        (("template", "qwen"), {"messages": [USER, {"role": "system", "content": "Hi"}]}, "at the beginning"),
    ],
)
def test_a_broken_rule_is_named(target, fields, said):
    assert violation(*target, request(*target)) is None
    assert said in violation(*target, request(*target) | fields)


def test_thinking_is_bound_to_what_came_before_it():
    first = request(*OPUS)
    turn = {"role": "assistant", "content": [signed_thinking(first), {"type": "text", "text": "Hello"}]}
    second = first | {"messages": [{"role": "user", "content": [MARKED]}, turn, USER]}
    assert violation(*OPUS, second) is None
    changed = second | {"system": "Be brief."}
    assert "bound to a different conversation" in violation(*OPUS, changed)
    assert violation(*HAIKU, changed) is None
    changed["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert BINDING_BETA in violation(*OPUS, changed, {})
    assert violation(*OPUS, changed, {"Anthropic-Beta": BINDING_BETA}) is None


async def test_a_strict_provider_answers_400(gateway, provider):
    refused = []
    provider.otherwise = strictly(answer(), refused=refused)
    assert (await gateway.call("messages", max_tokens=100)).status == 200
    response = await gateway.call("messages")
    assert (response.status, response.message) == (400, "max_tokens: Field required")
    assert refused == [response.message]
