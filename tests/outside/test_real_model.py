"""SmolLM2-135M-Instruct (by Hugging Face, Apache-2.0) on llama-server."""

import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import wire
from tests.support.agents import hosting, turn
from tests.support.conversation import Conversation
from tests.support.gateway import model
from tests.support.outside import TOOLS, installed, require
from tests.support.provider import Provider, reply

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "parameters": SCHEMA}


def weights():
    path = TOOLS / "smol.gguf"
    if not path.exists():
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(
                "HuggingFaceTB/SmolLM2-135M-Instruct",
                allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"],
                local_dir=TOOLS / "smol",
            )
        except OSError as error:
            require(False, f"SmolLM2-135M-Instruct from Hugging Face ({error})")
        subprocess.run([sys.executable, HERE / "convert.py", folder, f"{path}.part"], check=True)
        Path(f"{path}.part").rename(path)
    return path


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5) as response:
        return response.read().decode()


@pytest.fixture(scope="module")
def llama():
    packages = ("create", "-y", "-p", TOOLS / "llama", "-c", "conda-forge", "llama.cpp=*=cpu*")
    program = installed(TOOLS / "llama/bin/llama-server", "micromamba", *packages)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = (
        f"--alias smol --host 127.0.0.1 --port {port} -c 2048 -np 2 -t 1 --temp 0 --jinja --offline --metrics"
    )
    command = [program, "-m", weights(), "--chat-template-file", HERE / "tools.jinja", *options.split()]
    with subprocess.Popen(command, env={}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with suppress(OSError):
                    fetch(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def servers_own_count(url):
    text = fetch(f"{url}/metrics")
    names = ("prompt_tokens_total", "tokens_predicted_total")
    return [int(float(re.search(rf"^llamacpp:{name} (\S+)", text, re.MULTILINE)[1])) for name in names]


async def tool_call(gateway, dialect, streamed):
    asked = wire.request(dialect, "Call get_weather for Paris.")
    async with gateway.openai() as gpt, gateway.anthropic() as claude:
        if dialect == "messages":
            asked |= {"max_tokens": 60, "tools": [{"name": "get_weather", "input_schema": SCHEMA}]}
            if streamed:
                async with claude.messages.stream(**asked) as events:
                    block = (await events.get_final_message()).content[-1]
            else:
                block = (await claude.messages.create(**asked)).content[-1]
            return block.name, block.input
        if dialect == "responses":
            asked |= {"max_output_tokens": 60, "tools": [{"type": "function", **FUNCTION}]}
            answer = await gpt.responses.create(stream=streamed, **asked)
            call = ([event async for event in answer][-1].response if streamed else answer).output[-1]
        else:
            asked |= {"max_tokens": 60, "tools": [{"type": "function", "function": FUNCTION}]}
            if streamed:
                async with gpt.chat.completions.stream(**asked) as events:
                    answer = await events.get_final_completion()
            else:
                answer = await gpt.chat.completions.create(**asked)
            call = answer.choices[0].message.tool_calls[0].function
        return call.name, json.loads(call.arguments)


@pytest.mark.parametrize("dialect", wire.DIALECTS)
@pytest.mark.parametrize("streamed", [False, True])
async def test_it_answers_and_calls_a_tool_and_the_meter_agrees_with_the_server(
    start, llama, dialect, streamed
):
    gateway = await start(
        base_url=f"{llama}/v1", models={"m": model("smol")}, team={"budget": {"usd": "1/day"}}
    )
    before = servers_own_count(llama)
    assert (await gateway.sdk_text(dialect, stream=streamed)).strip()
    assert await tool_call(gateway, dialect, streamed) == ("get_weather", {"city": "Paris"})

    usage = await gateway.usage()
    counted = [now - then for now, then in zip(servers_own_count(llama), before, strict=True)]
    assert [usage["input_tokens"], usage["output_tokens"]] == counted
    assert (usage["requests"], usage["estimated_usd"]) == (2, 0)


@pytest.mark.parametrize("dialect", wire.DIALECTS)
@pytest.mark.parametrize("streamed", [False, True])
async def test_it_completes_a_hosted_turn_with_a_tool_call(start, llama, dialect, streamed):
    cap = {"max_output_tokens" if dialect == "responses" else "max_tokens": 80}
    async with Provider().running() as service:
        service.otherwise = reply(b"It is sunny in Paris.")
        tools = {"get_weather": {"python": None, "http": service.url, "parameters": SCHEMA}}
        # The template makes this small model call a tool whenever it has one.
        config = hosting(tools, dialect=dialect, settings=cap, prepare_step="tests.support.toys:tools_once")
        gateway = await start(base_url=f"{llama}/v1", models={"m": model("smol")}, **config)
        result = await turn(gateway, "Call get_weather for Paris.", stream=streamed)
    assert (result["status"], [seen.json for seen in service.seen]) == ("completed", [{"city": "Paris"}]), (
        result
    )
    assert "sunny" in result["output"]


@pytest.mark.parametrize("client", wire.DIALECTS)
@pytest.mark.parametrize("spoken", wire.DIALECTS)
async def test_each_sdk_converses_with_it_behind_an_entry_of_one_dialect(start, llama, client, spoken):
    entry = {"preset": "llama.cpp", "dialects": [spoken]}
    gateway = await start(base_url=llama, provider=entry, models={"m": model("smol", max_output_tokens=100)})
    # Passed through, llama.cpp's own Responses stream lacks the indexes that the SDK's helper needs.
    streams, tools = (client, spoken) != ("responses",) * 2, {"get_weather": SCHEMA}
    async with Conversation(gateway, client, "Call get_weather for Paris.", tools, streams) as talk:
        assert [each[1:] for each in (await talk.step()).calls] == [("get_weather", {"city": "Paris"})]
        talk.tools = {}  # the template makes this small model call a tool whenever it has one
        assert "sunny" in (await talk.step("It is sunny in Paris.")).text
    assert (await gateway.usage())["estimated_usd"] == 0
