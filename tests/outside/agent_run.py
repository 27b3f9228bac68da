"""Runs a coding agent through the gateway against a scripted provider, and prints what happened as JSON.

It is started in a network namespace of its own, so that the agent's defaults can reach nothing else.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from tests.support import wire
from tests.support.gateway import KEY, config_for, model, served
from tests.support.isolation import bring_up_loopback
from tests.support.provider import Provider, answer

PROOF = "it-has-run." * 2


def command_for(agent, programs, url, home):
    if agent.startswith("claude"):
        environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY}
        environment |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
        options = ["--allowedTools", "Read"]
        if agent.endswith("/mcp"):
            server = {"type": "http", "url": f"{url}/mcp", "headers": {"Authorization": f"Bearer {KEY}"}}
            options = [
                "--allowedTools",
                "mcp__gateway",
                "--mcp-config",
                json.dumps({"mcpServers": {"gateway": server}}),
            ]
        return [programs / "claude", "-p", "Read the note.", *options], environment
    settings = f'model = "gpt-5.5"\nopenai_base_url = "{url}/v1"\n'
    if agent != "codex as OpenAI":
        settings = (
            'model = "gpt-5.5"\nmodel_provider = "gateway"\n[model_providers.gateway]\nname = "gateway"\n'
        )
        settings += f'base_url = "{url}/v1"\nenv_key = "CODEX_API_KEY"\n'
    if "default model" in agent:
        settings = settings.partition("\n")[2]
    if agent.endswith("/mcp"):
        settings += f'[mcp_servers.gateway]\nurl = "{url}/mcp"\nbearer_token_env_var = "CODEX_API_KEY"\n'
        settings += 'default_tools_approval_mode = "approve"\n'
    (home / "config.toml").write_text(f"{settings}[analytics]\nenabled = false\n")
    options = ["--skip-git-repo-check", "--sandbox", "danger-full-access"]
    return [programs / "codex", "exec", *options, "Read the note."], {
        "CODEX_HOME": str(home),
        "CODEX_API_KEY": KEY,
    }


async def main(agent, budget, programs, home):
    (note := home / "note.txt").write_text(PROOF)
    tool = (
        ("Read", {"file_path": str(note)})
        if agent.startswith("claude")
        else ("exec_command", {"cmd": f"cat {note}"})
    )
    if "default model" in agent:  # whose one tool takes a script
        tool = ("functions__exec", {"input": f"text(await tools.exec_command({json.dumps(tool[1])}))"})
    if agent.endswith("/mcp"):
        name = "mcp__gateway__repeat" if agent.startswith("claude") else "mcp__gateway.repeat"
        tool = (name, {"text": PROOF[:11], "times": 2})
    counts = wire.Counts(10, 20, read=2000, written=500)

    async def script(request, seen):
        wants_the_note = seen.json.get("tools") and PROOF.encode() not in seen.body and seen.number < 5
        return await answer(counts, tool=tool if wants_the_note else None)(request, seen)

    async with Provider().running() as provider:
        provider.otherwise = script
        config = config_for(
            provider.url, models={"*": model()}, team={"budget": {"usd": budget, "per": "session"}}
        )
        if " through " in agent:
            config["providers"]["p"]["dialects"] = [agent.rpartition(" ")[2]]
        config["tools"] = {"repeat": {"python": "tests.support.toys:repeat"}}
        config["teams"]["a"]["tools"] = ["repeat"]
        (home / "scallion.yaml").write_text(json.dumps(config))
        async with served(
            "serve", "--config", home / "scallion.yaml", env={"PYTHONPATH": os.getcwd()}
        ) as gateway:
            command, environment = command_for(agent, programs, gateway.url, home)
            process = await asyncio.create_subprocess_exec(
                *command,
                env={"HOME": str(home), "PATH": os.environ["PATH"], **environment},
                cwd=home,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
            )
            said, _ = await asyncio.wait_for(process.communicate(), 90)
            usage = await gateway.usage()
            gateway.process.terminate()
            log = [json.loads(line) for line in (await gateway.process.stdout.read()).splitlines()]
    seen = [f"{each.headers}{each.body}" for each in provider.seen]
    result = {
        "exit": process.returncode,
        "said": said.decode(),
        "usage": usage,
        "log": log,
        "served": len(seen),
        "dialects": sorted({each.dialect for each in provider.seen}),
    }
    print(json.dumps(result | {"ran": PROOF in "".join(seen), "leaked": KEY in "".join(seen)}))


if __name__ == "__main__":
    bring_up_loopback()
    asyncio.run(main(*sys.argv[1:3], *map(Path, sys.argv[3:5])))
