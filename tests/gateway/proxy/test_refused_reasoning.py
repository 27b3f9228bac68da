"""Reasoning that a provider can't verify doesn't end a session."""

import pytest

from gateway.dialects.common.reasoning_envelope import Signature, wrap
from tests.support import wire
from tests.support.agents import SIGNATURE, calls, hosting, says, turn
from tests.support.gateway import NO_RETRY, model
from tests.support.provider import Provider, answer, reply

USER = {"role": "user", "content": "Go on."}
SAID = {"type": "text", "text": "Done."}
INVALID_SIGNATURE = "messages.1.content.0: Invalid `signature` in `thinking` block"
REFUSALS = {
    "messages": {"type": "invalid_request_error", "message": INVALID_SIGNATURE},
    "responses": {"code": "invalid_encrypted_content", "message": "The encrypted content is no good."},
    "chat": {"message": "Provider returned error", "metadata": {"raw": "Corrupted thought signature."}},
}
KINDS = {"messages": "signature", "responses": "encrypted", "chat": "reasoning_content"}


def history(client, signature):
    if client == "responses":
        summary = [{"type": "summary_text", "text": "Hmm."}]
        reasoning = {"type": "reasoning", "summary": summary, "encrypted_content": signature}
        said = {"type": "message", "id": "msg_1", "role": "assistant", "content": "Done."}
        return {"input": [USER, reasoning, said, USER]}
    if client == "messages":
        said = {"content": [{"type": "thinking", "thinking": "Hmm.", "signature": signature}, SAID]}
    else:
        said = {"content": "Done.", "reasoning_content": "Hmm.", "reasoning_details": [{"data": signature}]}
    return {"messages": [USER, {"role": "assistant", **said}, USER]}


def refusing(dialect, otherwise, reasoning=b"Hmm."):
    async def action(request, seen):
        chosen = reply({"error": REFUSALS[dialect]}, 400) if reasoning in seen.body else otherwise
        return await chosen(request, seen)

    return action


@pytest.mark.parametrize("spoken", wire.DIALECTS)
async def test_the_call_goes_again_without_it_and_is_charged_once(start, provider, spoken):
    gateway = await start(provider={"dialects": [spoken]}, stack=NO_RETRY)
    provider.otherwise = refusing(spoken, answer())
    for client in wire.DIALECTS:
        signature = "theirs" if client == spoken else wrap(Signature(KINDS[spoken], "theirs"), 4)
        for streams in (False, True):
            got = await gateway.call(client, stream=streams, **history(client, signature))
            assert (got.status, "reasoning" in got.headers["x-gateway-dropped"].split(", ")) == (200, True)
            assert (b"Done." in provider.seen[-1].body, b"msg_1" in provider.seen[-1].body) == (True, False)
    assert len(provider.seen) == 12
    assert (await gateway.settled(6))["output_tokens"] == 6 * wire.USUAL.output


@pytest.mark.usefixtures("agent_setup")
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("spoken", ["messages", "responses"])
async def test_a_hosted_turn_carries_on_at_a_standby_that_cannot_read_it(start, provider, spoken, streams):
    async with Provider().running() as spare:
        providers = {
            name: {"base_url": at.url, "dialects": [spoken]} for name, at in (("p", provider), ("q", spare))
        }
        models = {"m": {"targets": [{"provider": "p"}, {"provider": "q", "weight": 0}]}}
        gateway = await start(providers=providers, models=models, stack=NO_RETRY, **hosting({"repeat": {}}))
        provider.will(calls(("repeat", {"text": "a", "times": 2}), thinks=True))
        provider.otherwise = reply(status=503)
        spare.otherwise = refusing(spoken, says("Done."), SIGNATURE.encode())
        assert (await turn(gateway, stream=streams))["output"] == "Done."
        assert len(spare.seen) == 2


@pytest.mark.parametrize(
    ("message", "fields", "attempts"),
    [
        (INVALID_SIGNATURE, history("messages", ""), 2),
        (INVALID_SIGNATURE, {}, 1),
        (
            f"{INVALID_SIGNATURE}. The block is bound to a different conversation.",
            history("messages", "s"),
            1,
        ),
        ("max_tokens: Field required", history("messages", "s"), 1),
    ],
)
async def test_it_goes_again_at_most_once_and_only_if_that_can_help(
    start, provider, message, fields, attempts
):
    gateway = await start(provider={"dialects": ["messages"]}, models={"m": model("claude-opus-5-5")})
    provider.otherwise = reply({"error": {"message": message}}, 400)
    got = await gateway.call("messages", **fields)
    assert (got.status, got.message, len(provider.seen)) == (400, message, attempts)
