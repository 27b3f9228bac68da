"""A conversation that grows gives each provider a prompt that only grows, so that its cache keeps hitting."""

import json
import random
from itertools import pairwise, permutations

import pytest

from tests.support import wire
from tests.support.agents import says
from tests.support.gateway import NO_RETRY, model
from tests.support.provider import reply

STEPS = 8
MODELS = {"messages": "claude-opus-5-5", "responses": "gpt-6.3-astra", "chat": "gpt-4.1"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "pattern": r"\p{L}+"}}}
FILES = {
    "chat": [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERv8="}},
    ],
    "responses": [
        {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
        {"type": "input_file", "filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERv8="},
    ],
    "messages": [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERv8="},
        },
    ],
}
TOOLS = {
    "chat": {"type": "function", "function": {"name": "read", "parameters": SCHEMA}},
    "responses": {"type": "function", "name": "read", "parameters": SCHEMA},
    "messages": {"name": "read", "input_schema": SCHEMA},
}


class Agent:
    """A client that sends back all that it got, and adds to it by chance."""

    def __init__(self, dialect, chance):
        self._dialect = dialect
        self._chance = chance
        self._history = [{"role": "system", "content": "Be brief."}, self._user()]

    async def step(self, gateway):
        field = "input" if self._dialect == "responses" else "messages"
        got = await gateway.call(self._dialect, tools=[TOOLS[self._dialect]], **{field: self._history})
        assert got.status == 200, got.body
        results = getattr(self, f"_{self._dialect}")(got.json)
        self._history += results
        if self._chance.random() < 0.4:
            self._history.append({"role": "system", "content": f"Rule {len(self._history)}."})
        if not results or self._chance.random() < 0.3:
            self._history.append(self._user())

    def _content(self):
        kind = "input_text" if self._dialect == "responses" else "text"
        text = {"type": kind, "text": f"Größe {self._chance.random()}"}
        return self._chance.choice(
            [text["text"], [text, text], [text, self._chance.choice(FILES[self._dialect])]]
        )

    def _user(self):
        return {"role": "user", "content": self._content()}

    def _chat(self, body):
        message = body["choices"][0]["message"]
        self._history.append(message)
        calls = message.get("tool_calls") or ()
        return [{"role": "tool", "tool_call_id": call["id"], "content": self._content()} for call in calls]

    def _responses(self, body):
        self._history += body["output"]
        calls = [item["call_id"] for item in body["output"] if item["type"] == "function_call"]
        return [
            {"type": "function_call_output", "call_id": each, "output": self._content()} for each in calls
        ]

    def _messages(self, body):
        self._history.append({"role": "assistant", "content": body["content"]})
        calls = [block["id"] for block in body["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": each, "content": self._content()} for each in calls]
        return [{"role": "user", "content": results}] if results else []


def any_reply(chance):
    calls = [("read", {"path": f"é{n}"}) for n in range(chance.randrange(3))]
    text = chance.choice(["", "Let me look."]) if calls else "Done."
    return says(text, *calls, thinks=chance.random() < 0.7)


def prompt_of(seen):
    """The bytes that a provider caches, in its order, without the marks."""
    body = json.loads(seen.body.replace(b',"cache_control":{"type":"ephemeral"}', b""))
    history = body.get("messages") or body["input"]
    return "".join(json.dumps(each) for each in (body["tools"], body.get("system"), *history))


def assert_grows(requests):
    assert len(requests) > 1
    for earlier, later in pairwise(map(prompt_of, requests)):
        assert later[: len(earlier)] == earlier


@pytest.mark.slow
@pytest.mark.parametrize("client, spoken", list(permutations(wire.DIALECTS, 2)))
async def test_a_prompt_only_grows_through_translation(start, provider, client, spoken):
    gateway = await start(provider={"dialects": [spoken]}, models={"m": model(MODELS[spoken])})
    for seed in range(5):
        chance = random.Random(seed)
        agent = Agent(client, chance)
        for _ in range(STEPS):
            provider.will(any_reply(chance))
            await agent.step(gateway)
        assert_grows(provider.seen[-STEPS:])


@pytest.mark.slow
@pytest.mark.parametrize("client", wire.DIALECTS)
@pytest.mark.parametrize("first, second", list(permutations(wire.DIALECTS, 2)))
async def test_a_prompt_only_grows_after_a_failover_and_back(start, provider, client, first, second):
    providers = {name: {"base_url": provider.url, "dialects": [name]} for name in (first, second)}
    models = {
        "m": {"targets": [{"provider": first, "model": MODELS[first]}], "fallbacks": ["n"]},
        "n": {"targets": [{"provider": second, "model": MODELS[second]}]},
    }
    gateway = await start(providers=providers, models=models, stack=NO_RETRY)
    chance = random.Random(f"{client} {first} {second}")
    agent = Agent(client, chance)
    for step in range(STEPS):
        if step in (2, 3, 6):
            provider.will(reply({}, 503))
        provider.will(any_reply(chance))
        await agent.step(gateway)
    for dialect in (first, second):
        assert_grows([seen for seen in provider.seen if seen.dialect == dialect])
