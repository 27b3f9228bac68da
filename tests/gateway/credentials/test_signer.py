"""A signer that awaits and hashes the body, against a provider that checks each signature."""

import asyncio
import hashlib
import hmac

import pytest

from gateway.credentials.base import CredentialsError, Signer
from gateway.providers import accounts
from tests.support import wire
from tests.support.gateway import NO_RETRY, PRICE, PROVIDER_KEY
from tests.support.provider import answer, reply

TOKEN = "a-token-that-no-config-has"


def signature(method, url, headers, body):
    lines = [f"{name.lower()}: {value}" for name, value in headers.items() if name.lower() != "x-signature"]
    text = "\n".join([method, url, *lines, hashlib.sha256(body).hexdigest()])
    return hmac.new(TOKEN.encode(), text.encode(), "sha256").hexdigest()


class BodySigner(Signer):
    def __init__(self):
        self.token = TOKEN
        self.refresh = lambda: asyncio.sleep(0)

    async def sign(self, request):
        await self.refresh()
        request.headers["authorization"] = f"Token {self.token}"
        body = b"".join(request.body)
        request.headers["x-signature"] = signature(request.method, request.url, request.headers, body)

    def secrets(self):
        return [self.token]


@pytest.fixture
def signer(monkeypatch):
    """Stands in for the line that chooses credentials: a provider with no key gets this signer."""
    signer = BodySigner()
    static_keys = accounts.credentials_of
    monkeypatch.setattr(
        accounts, "credentials_of", lambda section: static_keys(section) if section.api_key else [signer]
    )
    return signer


def if_signed(action):
    async def check(request, seen):
        expected = signature(seen.method, f"http://{request.host}{seen.target}", seen.headers, seen.body)
        if seen.headers.getall("x-signature", []) != [expected]:
            return await reply(status=401)(request, seen)
        return await action(request, seen)

    return check


def with_a_spare(provider):
    """The model `m` is signed for, and falls back on a provider with a static key."""
    return {
        "providers": {
            "p": {"base_url": provider.url, "dialects": ["chat"]},
            "spare": {"base_url": provider.url, "dialects": ["chat"], "api_key": PROVIDER_KEY},
        },
        "models": {
            "m": {"targets": [{"provider": "p"}], "price": PRICE, "fallbacks": ["other"]},
            "other": {"targets": [{"provider": "spare"}], "price": PRICE},
        },
    }


async def refuse():
    raise CredentialsError(f"the token endpoint refused {TOKEN}")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("spoken", ["chat", "messages"], ids=["direct", "translated"])
async def test_a_model_call_is_signed_as_it_is_sent(start, provider, signer, spoken, streamed):
    provider.otherwise = if_signed(answer())
    gateway = await start(
        base_url=f"{provider.url}?api-version=1",
        provider={"api_key": [], "dialects": [spoken], "headers": {"x-own": "a: b"}},
    )
    headers = [("x-signature", "the client's"), ("x-twice", "1"), ("x-twice", "2"), ("x-empty", "")]
    got = await gateway.call("chat", model="alias", stream=streamed, headers=headers)
    (seen,) = provider.seen
    assert (got.status, seen.dialect, seen.json["model"]) == (200, spoken, "m")
    assert seen.headers.getall("authorization") == [f"Token {TOKEN}"]
    assert (seen.headers["x-own"], seen.headers.getall("x-twice")) == ("a: b", ["1", "2"])


async def test_token_counts_and_stored_responses_are_signed(start, provider, signer):
    gateway = await start(provider={"api_key": []})
    assert (await gateway.call("responses")).status == 200
    provider.otherwise = if_signed(reply({"input_tokens": 42}))
    for method, path, body in [
        ("POST", "/v1/messages/count_tokens?beta=true", wire.request("messages", model="alias")),
        ("GET", "/v1/responses/resp_1?include[]=a%20b", None),
        ("POST", "/v1/responses/resp_1/cancel", b""),
        ("DELETE", "/v1/responses/resp_1", None),
    ]:
        got = await gateway.send(path, body, method=method)
        assert (got.status, got.json, provider.seen[-1].target) == (200, {"input_tokens": 42}, path)


async def test_each_attempt_is_signed_anew(start, provider, signer):
    tokens = iter(["first-token", "second-token"])

    async def refresh():
        signer.token = next(tokens)

    signer.refresh = refresh
    provider.will(if_signed(reply(status=503)), if_signed(answer()))
    config = with_a_spare(provider)
    del config["providers"]["spare"]["api_key"]
    gateway = await start(**config)
    assert (await gateway.call()).status == 200
    assert [seen.headers["authorization"] for seen in provider.seen] == [
        "Token first-token",
        "Token second-token",
    ]


async def test_a_signer_that_fails_sends_nothing_and_the_call_fails_over(start, provider, signer):
    signer.refresh = refuse
    gateway = await start(**with_a_spare(provider))
    got = await gateway.call()
    assert (got.status, got.headers["x-gateway-provider"]) == (200, "spare")
    assert [seen.headers["authorization"] for seen in provider.seen] == [f"Bearer {PROVIDER_KEY}"]


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("refresh", refuse, "the token endpoint refused [redacted]"),
        ("refresh", lambda: asyncio.Event().wait(), "none came within 0.05 s"),
        ("token", "two\r\nlines", "a header has a line break in it, or an invalid name"),
    ],
)
async def test_with_no_other_target_the_caller_is_told_why_and_pays_nothing(
    start, provider, signer, attribute, value, cause
):
    setattr(signer, attribute, value)
    stack = [*NO_RETRY[:-1], {"timeout": {"connect": "50ms"}}]
    gateway = await start(provider={"api_key": []}, stack=stack)
    got = await gateway.call()
    assert (got.status, got.message) == (502, f"The gateway has no credential for the provider `p`: {cause}.")
    assert ((await gateway.usage())["usd"], provider.seen) == (0, [])


async def test_a_token_that_the_provider_quotes_is_redacted(start, provider, signer):
    provider.will(reply({"error": {"message": f"You sent {TOKEN}."}}, 400, {"x-echo": TOKEN}))
    gateway = await start(provider={"api_key": []})
    got = await gateway.call()
    assert (got.message, "x-echo" in got.headers) == ("You sent [redacted].", False)
