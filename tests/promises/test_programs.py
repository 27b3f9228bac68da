"""The programs in each release's docs and examples run unchanged.

`programs/VERSION/` has them byte for byte. The docs' blocks are `.txt`, as some are not whole modules.
"""

import ast
import asyncio
import json
import shutil
import sys
from pathlib import Path

import pytest

from gateway.host import Host
from middleware import Answer, ModelCall, Refusal, Request, Stack, UpstreamError
from middleware.agents import Agent
from middleware.guardrails import Guardrail
from middleware.testing import Lint, ScriptedModel
from tests.promises.surface import ENVIRONMENT
from tests.support.agents import calls, heard, says, turn
from tests.support.gateway import config_for, model, served

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).parent / "programs" / "0.1.0"
EXAMPLES = PROGRAMS / "examples"


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def refund(amount: int) -> str:
    """Gives money back."""
    return f"Refunded {amount}."


async def output_of(program, folder, **variables):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, program, cwd=folder, env=ENVIRONMENT | variables, stdout=pipe, stderr=pipe
    )
    output, errors = await process.communicate()
    assert (process.returncode, errors) == (0, b"")
    return output.decode()


def names_in(block):
    names = {"__name__": __name__}
    exec((PROGRAMS / "docs" / block).read_text(), names)
    return names


async def test_the_two_forms_of_a_layer(tmp_path):
    assert await output_of(PROGRAMS / "docs/two_forms.txt", tmp_path) == "search called fast\n"


async def test_the_built_in_layers_without_the_gateway(tmp_path):
    assert await output_of(PROGRAMS / "docs/built_in_layers.txt", tmp_path) == ""
    assert (tmp_path / "spend.db").exists()


async def test_the_recipes(capsys):
    recipes = names_in("recipes.txt")
    stack = Stack().use(Lint()).use(recipes["ask_twice"])
    for name in ("Gate", "CountEvents", "Report"):
        stack.use(recipes[name]())
    chain = stack.run(ScriptedModel("one two three", UpstreamError("Down."), "four"))
    assert await chain(ModelCall(stream=True)) == Answer("one two three")
    assert capsys.readouterr().out == "3\n"
    assert await chain(ModelCall()) == Answer("four")
    assert await chain(ModelCall(headers={"x-ping": "1"})) == Answer("pong")
    with pytest.raises(Refusal, match="Interns"):
        await chain(ModelCall(team="interns", request=Request(b'{"tools": []}')))


async def test_guardrails_of_ones_own(provider):
    checks = names_in("own_guardrails.txt")
    guardrails = [
        Guardrail(checks["no_prices"], at="output"),
        Guardrail(checks["cap_refunds"], at="tool_call"),
    ]
    agent = Agent("shop", model="m", tools=[refund], guardrails=guardrails)
    provider.will(calls(("refund", {"amount": 500})), says("That is $100."))
    async with Host(config_for(provider.url)) as host:
        result = await host.run(agent, "A refund, please.", team="a")
    assert heard(provider.seen[1]).last_results[0].startswith("Refunded 100.")
    assert result.status == "blocked"
    assert "Prices come from the shop" in result.error.message


async def test_a_host_on_a_config_file(provider, tmp_path, monkeypatch):
    config = config_for(
        provider.url,
        models={"fast": model()},
        agents={"support": {"model": "fast"}},
        teams={"search": {"agents": ["support"]}},
    )
    (tmp_path / "scallion.yaml").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path)
    provider.will(
        says("On its way."), calls(("add", {"a": 2, "b": 3})), says(lambda got: got.last_results[0])
    )
    source = (PROGRAMS / "docs/host.txt").read_text()
    names = {"add": add}
    await eval(compile(source, "host.txt", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert heard(provider.seen[0]).items == [("user", "Where is order A-100?")]
    assert (names["result"].status, names["result"].output) == ("completed", "5")


async def test_the_agent_in_a_program_of_its_own(provider, tmp_path):
    provider.will(calls(("add", {"a": 1234, "b": 4321})), says(lambda got: f"It is {got.last_results[0]}."))
    variables = {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "made-up"}
    assert await output_of(EXAMPLES / "agent.py", tmp_path, **variables) == "It is 5555.\n"


async def test_the_example_config_and_its_layers(provider, tmp_path):
    """Only its addresses are changed, which are fixed ports and real providers."""
    shutil.copy(EXAMPLES / "layers.py", tmp_path)
    text = (EXAMPLES / "scallion.yaml").read_text()
    text = text.replace("127.0.0.1:8080", "127.0.0.1:0").replace(
        "admin:\n", "admin:\n  listen: 127.0.0.1:0\n"
    )
    text = text.replace("    preset:", f"    base_url: {provider.url}\n    preset:")
    config = tmp_path / "scallion.yaml"
    config.write_text(text)
    names = ("SCALLION_ADMIN_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "SEARCH_CI_KEY", "INTERNS_KEY")
    variables = {name: f"made-up-{name}" for name in names}
    async with served("serve", "-c", config, env=ENVIRONMENT | variables) as gateway:
        response = await gateway.call(model="fast", max_tokens=9000, key=variables["INTERNS_KEY"])
    assert response.status == 200
    assert "x-took-ms" in response.headers
    assert provider.seen[0].json["max_tokens"] == 2000


async def test_the_support_agent(provider, tmp_path):
    config = shutil.copytree(EXAMPLES / "support", tmp_path / "support") / "scallion.yaml"
    variables = {
        "OPENAI_BASE_URL": provider.url,
        "OPENAI_API_KEY": "made-up",
        "SUPPORT_KEY": "made-up-too",
        "LISTEN": "127.0.0.1:0",
        "ADMIN_LISTEN": "127.0.0.1:0",
        "PYTHON": sys.executable,
    }
    provider.will(
        calls(("find_order", {"order_id": "A-999"}), ("warehouse__stock", {"item": "kettle"})),
        calls(("returns", {"task": "Can A-100 be returned?"})),
        calls(("find_order", {"order_id": "A-100"})),
        says("Yes: it came 12 days ago."),
        says("It can."),
        says("You can return it."),
    )
    async with served("serve", "-c", config, env=ENVIRONMENT | variables) as gateway:
        asked = "Can I return order A-100? I paid with 4111 1111 1111 1111."
        result = await turn(gateway, asked, agent="support", key="made-up-too")
    requests = [heard(seen) for seen in provider.seen]
    assert result["output"] == "You can return it."
    assert requests[0].items[0][1].endswith("[a card number].")
    assert "within 30 days" in requests[0].items[0][1]
    assert "There is no such order." in requests[1].last_results[0]
    assert requests[1].last_results[1] == "14"
    assert '"item":"kettle"' in requests[3].last_results[0]
    assert requests[5].last_results == ["It can."]
