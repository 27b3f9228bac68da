"""An endpoint with another kind of body, or with its model in the path, is limited and routed like any."""

import base64
import json
from dataclasses import replace

import pytest

from gateway.dialects.common.openai.plain import PlainDialect
from gateway.endpoints import ENDPOINTS, embeddings
from gateway.routes import model_calls
from middleware import Request
from tests.support.provider import reply

SOUND = bytes(range(256))


class SoundBody:
    """The body is not JSON, and the path names the model."""

    def read(self, body, headers, path_params):
        fields = {"model": path_params["model"], "sound": base64.b64encode(body).decode()}
        return Request(json.dumps(fields).encode()), 7

    def write(self, request, new_model, headers):
        return [base64.b64decode(request.get("sound"))]


@pytest.fixture(autouse=True)
def _sound_endpoint(monkeypatch, provider):
    endpoint = replace(embeddings.ENDPOINT, path="/sounds/{model}/embed", body=SoundBody())
    monkeypatch.setattr(model_calls, "ENDPOINTS", (*ENDPOINTS, endpoint))
    provider.otherwise = reply({"data": [], "usage": {"prompt_tokens": 5}})


async def test_it_goes_upstream_under_the_providers_name_and_is_metered(gateway, provider):
    assert (await gateway.send("/v1/sounds/alias/embed", SOUND)).status == 200
    (seen,) = provider.seen
    assert (seen.target, seen.body) == ("/v1/sounds/m/embed", SOUND)
    usage = await gateway.usage()
    assert (usage["requests"], usage["input_tokens"], usage["usd"]) == (1, 5, 0.00001)


async def test_it_is_held_to_the_keys_models_and_limits(start):
    gateway = await start(key={"models": ["m"], "limits": {"requests": "1/day"}})
    statuses = [
        (await gateway.send(f"/v1/sounds/{model}/embed", SOUND)).status for model in ("alias", "m", "m")
    ]
    assert statuses == [403, 200, 429]


async def test_the_cache_tells_its_bodies_apart(start):
    gateway = await start(team={"stack": ["cache"]})
    replies = [await gateway.send("/v1/sounds/m/embed", body) for body in (SOUND, SOUND, SOUND[1:])]
    assert [each.headers["x-gateway-cache"] for each in replies] == ["miss", "hit", "miss"]


@pytest.mark.parametrize("field", ["query", "documents", "name", "status"])
async def test_guardrails_see_every_text_of_an_api_that_names_none(start, provider, monkeypatch, field):
    class Ranking(PlainDialect):
        name = "embeddings"  # which the provider lists

    endpoint = replace(embeddings.ENDPOINT, path="/rank", dialect=Ranking())
    monkeypatch.setattr(model_calls, "ENDPOINTS", (*ENDPOINTS, endpoint))
    gateway = await start(team={"stack": [{"guardrail": {"check": "patterns", "patterns": ["forbidden"]}}]})
    assert (await gateway.send("/v1/rank", {"model": "m", field: ["fine"]})).status == 200
    assert (await gateway.send("/v1/rank", {"model": "m", field: ["forbidden"]})).code == "guardrail_blocked"
    provider.will(reply({"results": [{"document": "forbidden"}]}))
    assert (await gateway.send("/v1/rank", {"model": "m", field: ["fine"]})).code == "guardrail_blocked"
