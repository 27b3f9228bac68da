"""The official SDKs, with nothing changed but the base URL and the key."""

import agents
import anthropic
import openai
import pytest

from tests.support import wire
from tests.support.provider import DROP, answer, reply, stream
from tests.support.wire import DIALECTS

WEATHER = ("get_weather", {"city": "Paris"})


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_call_works(gateway, dialect, streamed):
    assert await gateway.sdk_text(dialect, stream=streamed) == wire.TEXT


async def test_embeddings_work(gateway):
    async with gateway.openai() as sdk:
        assert (await sdk.embeddings.create(model="m", input="Hi")).data[0].embedding == [0.5, 1.5]


async def test_the_stream_helpers_assemble_a_tool_call(gateway, provider):
    provider.otherwise = answer(tool=WEATHER)
    async with gateway.openai() as gpt, gateway.anthropic() as claude:
        async with gpt.chat.completions.stream(**wire.request("chat")) as events:
            assert (await events.get_final_completion()).choices[0].message.tool_calls[
                0
            ].function.name == WEATHER[0]
        async with gpt.responses.stream(**wire.request("responses")) as events:
            assert (await events.get_final_response()).output[0].arguments == '{"city": "Paris"}'
        async with claude.messages.stream(max_tokens=9, **wire.request("messages")) as events:
            assert (await events.get_final_message()).content[0].input == WEATHER[1]


@pytest.mark.parametrize(
    ("dialect", "sdk"), [("chat", openai), ("responses", openai), ("messages", anthropic)]
)
async def test_each_error_is_the_matching_type(start, provider, dialect, sdk):
    gateway = await start(team={"models": ["m"]}, key={"limits": {"requests": "2/day"}})

    async def raised(kind, **options):
        with pytest.raises(kind) as caught:
            await gateway.sdk_text(dialect, stream=False, **options)
        response = caught.value.response
        return response.json()["error"].get("code"), response.headers.get("x-gateway-limit")

    assert await raised(sdk.AuthenticationError, key="wrong") == ("invalid_api_key", None)
    assert await raised(sdk.BadRequestError, model=5) == ("invalid_request", None)
    assert await raised(sdk.PermissionDeniedError, model="alias") == ("not_allowed", None)
    assert await raised(sdk.NotFoundError, model="unknown") == ("model_not_found", None)
    provider.will(reply({"error": {"code": "theirs"}}, 400), reply({"error": {}}, 429, {"retry-after": "60"}))
    assert await raised(sdk.BadRequestError) == ("theirs", None)
    assert await raised(sdk.RateLimitError) == (None, None)
    assert await raised(sdk.RateLimitError) == ("rate_limit_exceeded", "key:a/k:requests/day")


@pytest.mark.parametrize(("dialect", "sdk"), [("chat", openai), ("messages", anthropic)])
async def test_a_spent_budget_stops_the_sdk_after_one_request(start, dialect, sdk):
    gateway = await start(team={"budget": {"usd": "0/day"}})
    with pytest.raises(sdk.RateLimitError) as caught:
        await gateway.sdk_text(dialect, stream=True, max_retries=2)
    assert caught.value.request_id == caught.value.response.headers["x-gateway-request-id"]
    assert await gateway.metric("gateway_requests_total") == 1


@pytest.fixture(params=["responses", "chat"])
async def agent(request, gateway):
    @agents.function_tool
    def get_weather(city: str) -> str:
        return f"Sunny in {city}"

    kind = agents.OpenAIResponsesModel if request.param == "responses" else agents.OpenAIChatCompletionsModel
    agents.set_tracing_disabled(True)
    async with gateway.openai() as client:
        yield agents.Agent(name=request.param, model=kind("m", client), tools=[get_weather])


async def run_streamed(agent):
    result = agents.Runner.run_streamed(agent, "Weather?")
    async for _ in result.stream_events():
        pass
    return result


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
async def test_an_agent_runs_a_tool_and_every_round_is_charged(gateway, provider, agent, streamed):
    provider.will(answer(tool=WEATHER))
    result = await (run_streamed(agent) if streamed else agents.Runner.run(agent, "Weather?"))
    assert result.final_output == wire.TEXT
    assert b"Sunny in Paris" in provider.seen[1].body
    assert (await gateway.usage())["usd"] == 0.00044


async def test_an_agent_raises_on_a_broken_stream(provider, agent):
    provider.will(stream(*wire.events(agent.name)[:4], DROP))
    with pytest.raises(openai.APIError, match="closed the connection"):
        await run_streamed(agent)
