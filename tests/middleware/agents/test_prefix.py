"""Between compactions a session's prompt only grows, and reasoning goes back only under its own prefix."""

import json
import random
from itertools import pairwise

import msgspec
import pytest
from aiohttp import web

from gateway.host import Host
from middleware.agents import Agent, Message, Passage
from tests.support import wire
from tests.support.agents import calls, heard, hosting, resume, says, session, turn
from tests.support.gateway import NO_RETRY, PRICE, config_for, model
from tests.support.oversight import BY_WORD, SECRET, guarded
from tests.support.provider import Provider, reply
from tests.support.strict import signed_thinking, violation

pytestmark = pytest.mark.usefixtures("agent_setup")

CLAUDE = "claude-opus-5-5"
MODELS = {"chat": "gpt-5.2", "responses": "gpt-5.2", "messages": CLAUDE}
RETRIEVAL = {"python": f"{__name__}:by_words"}
MEMORIES = "/v1/memories?user=ada"
ADD = ("add", {"a": 1})


def by_words(ctx):
    return [Passage(f"All about {word[::-1]}.", "faq.md") for word in ctx.input.split()[1:]]


def thinking(text="", *uses):
    """A reply that Claude has signed for its request. In the other dialects it has the usual reasoning."""

    async def action(request, seen):
        response = await says(text, *uses, thinks=True)(request, seen)
        if seen.dialect != "messages" or response.status != 200:
            return response
        whole = json.loads(response.body)
        whole["content"][:2] = [signed_thinking(seen.json)]
        return web.json_response(whole)

    return action


def fault_in(seen, may_drop=False):
    """Why Claude would refuse it. Unless `may_drop`, as if it had not been asked to drop stale blocks."""
    body = seen.json
    if not may_drop:
        body.get("thinking", {}).pop("block_binding", None)
    return violation("messages", CLAUDE, body, seen.headers)


def unmarked(value):
    if isinstance(value, dict):
        return {name: unmarked(each) for name, each in value.items() if name != "cache_control"}
    return [unmarked(each) for each in value] if isinstance(value, list) else value


def prompt_of(seen):
    """Its bytes in the order in which a provider caches them, with the last message left open."""
    fields = msgspec.json.decode(seen.body, type=dict[str, msgspec.Raw])
    names = ("tools", "system", "instructions", "messages", "input")
    prompt = b"".join(bytes(fields.get(name, b"")) for name in names)
    if b"cache_control" in prompt:
        prompt = b"".join(msgspec.json.encode(unmarked(seen.json.get(name))) for name in names[:4])
    return prompt.rstrip(b"]}")


def is_summary(seen):
    return b"Summarise this conversation" in seen.body


def told(seen):
    return "\n".join(text for role, text in heard(seen).items if role == "user")


def believed(seen):
    """The ids of the facts that the prompt lists, and doesn't take back after."""
    ids = set()
    for line in told(seen).splitlines():
        if line.startswith("mem_"):
            name, _, text = line.partition(":")
            (ids.add if text else ids.discard)(name)
    return ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dialect", "standby", "seed"),
    [
        (dialect, wire.DIALECTS[(place + seed) % 3], seed)
        for place, dialect in enumerate(wire.DIALECTS)
        for seed in range(3)
    ],
)
async def test_a_growing_session_gives_a_growing_prefix(start, provider, clock, dialect, standby, seed):
    chance, facts, down = random.Random(f"{dialect}{seed}"), [], False
    compactions, prompts = [0], {}

    async def serve(request, seen):
        if down and request.url.port == provider.port:
            return web.json_response({"error": {"message": "Down."}}, status=503)
        if is_summary(seen):
            compactions[0] += 1
            return await says("Earlier things.")(request, seen)
        prompts.setdefault((request.url.port, compactions[0]), []).append(prompt_of(seen))
        sent.append(seen)
        choices = [
            ADD,
            ("remember", {"fact": f"Likes {chance.randrange(9)}, naïvely."}),
            ("forget", {"id": chance.choice(facts or ["mem_0"])}),
            ("ask_user", {"question": "Which?"}),
        ]
        uses = chance.sample(choices, chance.choice((0, 0, 1, 2)))
        return await thinking("word " * chance.randrange(1, 400), *uses)(request, seen)

    sent = []
    async with Provider().running() as spare:
        provider.otherwise = spare.otherwise = serve
        targets = [
            {"provider": "p", "model": MODELS[dialect]},
            {"provider": "q", "model": MODELS[standby], "weight": 0},
        ]
        config = {
            "providers": {
                "p": {"base_url": provider.url, "dialects": [dialect]},
                "q": {"base_url": spare.url, "dialects": [standby]},
            },
            "models": {"m": {"targets": targets, "price": PRICE, "context_window": 9_000}},
            "stack": NO_RETRY,
            **hosting({"add": {}}, instructions="Help.", memory=True, questions=True, retrieval=RETRIEVAL),
        }
        gateway = await start(**config)
        result = {"status": "completed"}
        for number in range(30):
            clock.advance(3_600)  # past any open circuit
            down = chance.random() < 0.2
            if chance.random() < 0.1:
                gateway = await start(**config)
            if facts and chance.random() < 0.2:
                await gateway.send(MEMORIES.replace("?", f"/{chance.choice(facts)}?"), method="DELETE")
            facts = [each["id"] for each in (await gateway.send(MEMORIES)).json["memories"]]
            before = len(sent)
            if result["status"] == "paused" and chance.random() < 0.8:
                result = await resume(gateway, "s", answers="That.")
                assert believed(sent[before]) <= set(facts)
            else:
                word = chance.choice(("tea", "jam", "ink", f"thing{number}"))
                result = await turn(gateway, f"About {word}", session="s", user="ada")
                assert believed(sent[before]) == set(facts)
                assert told(sent[before]).count(f"All about {word[::-1]}.") == 1
            assert result["status"] in ("completed", "paused"), result

    # Thinking that came back through a translation is left to `drop_block`.
    assert not any(
        fault_in(seen, may_drop=dialect != "messages") for seen in sent if seen.dialect == "messages"
    )
    assert compactions[0] and len(prompts) < len(sent) / 4
    for each in prompts.values():
        for earlier, later in pairwise(each):
            assert later[: len(earlier)] == earlier


async def test_the_input_that_a_compaction_kept_stays_in_later_turns(start, provider):
    gateway = await start(models={"m": model(context_window=4_000)}, **hosting({"add": {}}))
    provider.will(*[says("word " * 700, ADD)] * 4)
    await turn(gateway, "First.", session="s")
    await turn(gateway, "Second.", session="s")
    assert any(map(is_summary, provider.seen))
    assert prompt_of(provider.seen[-1]).startswith(prompt_of(provider.seen[-2]))


async def test_a_fact_that_is_deleted_is_taken_back_once_and_is_not_in_the_transcript(start, provider):
    gateway = await start(**hosting(memory=True, retrieval=RETRIEVAL))
    provider.will(calls(("remember", {"fact": "Likes tea."})))
    await turn(gateway, "About tea", session="s", user="ada")
    (fact,) = (await gateway.send(MEMORIES)).json["memories"]
    await gateway.send(MEMORIES, method="DELETE")
    for text in ("Second", "Third"):
        await turn(gateway, text, session="s", user="ada")
    _, second, third = (text for role, text in heard(provider.seen[-1]).items if role == "user")
    assert ("forgotten" in second, second.endswith(f"{fact['id']}\n\nSecond"), third) == (True, True, "Third")
    stored = (await session(gateway, "s"))["transcript"]
    assert [each["content"] for each in stored if each["role"] == "user"] == ["About tea", "Second", "Third"]


async def test_a_client_that_keeps_the_history_keeps_its_prefix_up_to_the_last_input(start, provider):
    gateway = await start(**hosting(memory=True, retrieval=RETRIEVAL))
    provider.will(calls(("remember", {"fact": "Likes tea."})))
    await turn(gateway, user="ada")
    for word in ("tea", "jam"):
        await gateway.call(model="agent/helper", prompt=f"About {word}", user="ada")
    first, second = map(heard, provider.seen[-2:])
    assert "Likes tea." in first.instructions == second.instructions
    assert "All about maj." in second.items[-1][1]


async def test_guardrails_check_passages_once_and_one_that_is_blocked_spoils_one_turn(start, provider):
    own = [{"check": "secrets", "action": "redact", "roles": ["system"]}]
    gateway = await start(**hosting(retrieval=RETRIEVAL, guardrails=own), **guarded(BY_WORD, at="input"))
    texts = (f"About {SECRET[::-1]}", f"About {'forbidden'[::-1]}", "About tea")
    statuses = [(await turn(gateway, text, session="s"))["status"] for text in texts]
    assert statuses == ["completed", "blocked", "completed"]
    assert "All about [REDACTED]." in told(provider.seen[-1])
    assert prompt_of(provider.seen[1]).startswith(prompt_of(provider.seen[0]))


def change_instructions(ctx):
    ctx.instruct("Hurry.")


def change_tools(ctx):
    del ctx.tools["other"]


def add_a_message(ctx):
    ctx.messages.append(Message.user("Hurry."))


def drop_old_messages(ctx):
    del ctx.messages[1:3]


@pytest.mark.parametrize("change", [change_instructions, change_tools, add_a_message, drop_old_messages])
@pytest.mark.parametrize("steps", [{3}, {3, 4, 5}, {2, 4}])
async def test_stale_thinking_is_not_sent_when_a_hook_changes_the_prefix(provider, change, steps):
    def prepare(ctx):
        if ctx.step in steps:
            change(ctx)

    def add(a: int) -> int:
        return a

    def other() -> None:
        pass

    provider.will(*[thinking("", ADD)] * 4, thinking("Done."))
    config = config_for(provider.url, models={"m": model(CLAUDE)})
    agent = Agent("a", model="m", dialect="messages", tools=[add, other], prepare_step=prepare)
    async with Host({name: config[name] for name in ("providers", "models")}) as host:
        assert (await host.run(agent, "Hi")).output == "Done."
    assert list(map(fault_in, provider.seen)) == [None] * 5
    assert heard(provider.seen[-1]).signatures


async def test_thinking_that_is_refused_all_the_same_is_never_sent_again(start, provider):
    config = hosting({"add": {}}, dialect="messages")
    message = "messages.1.content.0: Invalid `signature` in `thinking` block."
    provider.will(thinking("", ADD), reply({"error": {"message": message}}, 400), thinking("Done."))
    assert (await turn(await start(**config), session="s"))["output"] == "Done."
    gateway = await start(**config)
    await turn(gateway, session="s")
    assert [len(heard(seen).signatures) for seen in provider.seen] == [0, 1, 0, 1]
    assert prompt_of(provider.seen[3]).startswith(prompt_of(provider.seen[2]))
    assert sum("reasoning" in each for each in (await session(gateway, "s"))["transcript"]) == 2

    provider.otherwise = reply({"error": {"message": message}}, 400)
    assert ((await turn(gateway, session="s"))["status"], len(provider.seen)) == ("failed", 6)
