"""Hosted agents: a turn's CPU beside two frameworks', 2,000 sessions at once, and long sessions."""

import asyncio
import json
import os
import resource
import shutil
import statistics
import sys
import tempfile
from contextlib import AsyncExitStack
from importlib.metadata import version
from pathlib import Path

import aiohttp
import httptools
import psutil
import uvloop

from bench import agent_tools, ends, proxy, work
from bench.agent_tools import ANSWER, INSTRUCTIONS, QUESTION, TOOLS
from bench.processes import CORES, cpu_microseconds, kill, launch_gateway, pin
from tests.support.servers import Server

SESSIONS = 2_000
MORE_STEPS = 20


def _reply(message, finish):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": None} | message,
        "finish_reason": finish,
    }
    usage = {"prompt_tokens": 60, "completion_tokens": 40, "total_tokens": 100}
    body = json.dumps(
        {
            "id": "c",
            "object": "chat.completion",
            "created": 1,
            "model": "m",
            "choices": [choice],
            "usage": usage,
        }
    )
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
        len(body),
        body.encode(),
    )


def _call(tool):
    return {
        "id": f"call_{tool.__name__}",
        "type": "function",
        "function": {"name": tool.__name__, "arguments": '{"city":"Oslo"}'},
    }


CALLS, SAYS = _reply({"tool_calls": [*map(_call, TOOLS)]}, "tool_calls"), _reply({"content": ANSWER}, "stop")
RESULTS = [tool("Oslo").encode() for tool in TOOLS]


class Model(ends.Parsing):
    """Calls the three tools, and answers once it has their results. `N rounds` in the input asks for more."""

    parser_type = httptools.HttpRequestParser
    held = None
    """While it is a list, replies wait in it."""

    def on_message_complete(self):
        since_input = b"".join(self.parts).rpartition(QUESTION.encode())[2]
        self.parts.clear()
        rounds = int(since_input.split()[0]) if since_input.startswith(b" ") else 1
        reply = SAYS if all(since_input.count(result) >= rounds for result in RESULTS) else CALLS
        if Model.held is None:
            self.transport.write(reply)
        else:
            Model.held.append((self.transport, reply))


class Ours:
    def __init__(self, process, port, http):
        self.process, self._url, self._http = process, f"http://127.0.0.1:{port}/v1", http

    async def turn(self, rounds=1, **fields):
        asked = {"input": f"{QUESTION} {rounds} rounds" if rounds != 1 else QUESTION, **fields}
        async with self._http.post(f"{self._url}/agents/cities/turns", json=asked) as response:
            result = await response.json()
        if (result.get("output"), result.get("usage", {}).get("requests")) != (ANSWER, rounds + 1):
            raise SystemExit(f"a wrong result: {result}")
        return result["session"]

    async def round(self, at_once, each):
        async def caller():
            for _ in range(each):
                await self.turn()

        await asyncio.gather(*(caller() for _ in range(at_once)))


class Peer:
    def __init__(self, process):
        self.process = process

    async def round(self, at_once, each):
        self.process.stdin.write(b"%d %d\n" % (at_once, each))
        if await self.process.stdout.readline() != b"done\n":
            raise SystemExit("a framework failed")


async def start_ours(running, folder, upstream, **more):
    config = proxy.config(upstream) | more
    config["teams"]["team"]["agents"] = ["cities"]
    config["tools"] = {tool.__name__: {"python": f"agent_tools:{tool.__name__}"} for tool in TOOLS}
    config["agents"] = {"cities": {"model": "fast", "instructions": INSTRUCTIONS, "tools": ["*"]}}
    log = running.enter_context((folder / "access.log").open("ab"))
    process, (port, _) = await launch_gateway(running, folder, config, CORES[-1], log)
    http = aiohttp.ClientSession(
        headers={"authorization": f"Bearer {work.KEY}"}, connector=aiohttp.TCPConnector(limit=0)
    )
    return Ours(process, port, await running.enter_async_context(http))


async def start_peer(running, name, upstream):
    pipe, script = asyncio.subprocess.PIPE, Path(__file__).with_name("agent_peers.py")
    process = await asyncio.create_subprocess_exec(
        sys.executable, script, name, upstream, stdin=pipe, stdout=pipe, env={}
    )
    running.push_async_callback(process.wait)
    running.callback(kill, process)
    pin(process.pid, CORES[-1])
    return Peer(process)


async def cpu_of(process, work):
    before = cpu_microseconds(process)
    await work
    return cpu_microseconds(process) - before


async def turns(runners):
    print(
        "\nMilliseconds of CPU for a turn of two model calls and three tools; in brackets, times Scallion's"
    )
    print(f"{'at once':>8}" + "".join(f"{name:>26}" for name in runners))
    for at_once, each in ((16, 2), (1, 10)):
        _warm_up, *rounds = [
            [
                await cpu_of(runner.process, runner.round(at_once, each)) / at_once / each
                for runner in runners.values()
            ]
            for _ in range(16)
        ]
        medians = [statistics.median(column) / 1000 for column in zip(*rounds, strict=True)]
        ratios = [statistics.median(row[at] / row[0] for row in rounds) for at in range(len(runners))]
        print(
            f"{at_once:8}"
            + "".join(f"{f'{cpu:.2f} ({ratio:.1f})':>26}" for cpu, ratio in zip(medians, ratios, strict=True))
        )


async def many_at_once(ours):
    def megabytes():
        return psutil.Process(ours.process.pid).memory_info().rss / 1e6

    print(f"\n{SESSIONS:,} new sessions at once in one worker, five times over. Megabytes resident:")
    print(f"{'before':>8}{'all in their first model call':>31}{'after':>8}")
    for _ in range(5):
        before, Model.held = megabytes(), []
        running = asyncio.gather(*(ours.turn() for _ in range(SESSIONS)))
        async with asyncio.timeout(60):
            while len(Model.held) < SESSIONS and not running.done():
                await asyncio.sleep(0.05)
        during, held, Model.held = megabytes(), Model.held, None
        for transport, reply in held:
            transport.write(reply)
        await running
        print(f"{before:8.0f}{during:31.0f}{megabytes():8.0f}")


async def long_sessions(ours):
    """A step's cost is what more steps add to a turn, and so leaves out the one read at its start."""
    print("\nA session's length, in microseconds of CPU")
    print(f"{'messages':>9}{'a step':>9}{'a turn of one step':>20}")
    figures = {50: [], 500: []}
    for _ in range(15):
        for length, rounds in figures.items():
            name = ""
            for _ in range(length // 50):
                name = await ours.turn(12, session=name)  # 50 messages, as chat counts them
            short = await cpu_of(ours.process, ours.turn(0, session=name))
            long = await cpu_of(ours.process, ours.turn(MORE_STEPS, session=name))
            rounds.append(((long - short) / MORE_STEPS, short))
    for length, rounds in figures.items():
        step, turn = (statistics.median(column) for column in zip(*rounds, strict=True))
        print(f"{length:9}{step:9.0f}{turn:20.0f}")


async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    model = await asyncio.get_running_loop().create_server(Model, "127.0.0.1", 0, backlog=4096)
    upstream = f"http://127.0.0.1:{model.sockets[0].getsockname()[1]}"
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        shutil.copy(agent_tools.__file__, folder)
        redis = running.enter_context(Server(folder, "appendonly yes"))
        runners = {
            "Scallion, SQLite": (ours := await start_ours(running, folder, upstream)),
            "Scallion, Redis": await start_ours(running, folder, upstream, store=redis.url),
            f"Agents SDK {version('openai-agents')}": await start_peer(running, "agents", upstream),
            f"LangChain {version('langchain')}": await start_peer(running, "langchain", upstream),
        }
        for pid in (os.getpid(), redis.process.pid):
            pin(pid, CORES[0])
        await turns(runners)
        await long_sessions(ours)
        await many_at_once(ours)


if __name__ == "__main__":
    uvloop.run(main())
