"""Hosted agents: a turn's CPU beside two frameworks', 2,000 sessions at once, and long sessions.

Every framework runs the agent in `agent_tools.py` on the same scripted model, and each answer is checked.
With `--lone`, it measures only one turn at a time, on SQLite and in the Agents SDK.
"""

import argparse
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

ROUNDS = 15
SESSIONS = 2_000
WAVES = 5
OPEN_FILES = 8192
CROWD = (16, 2)
LONE = (1, 10)
"""How many callers a round has, and how many turns each of them takes."""

SESSION_LENGTHS = (50, 500)
EXTRA_STEPS = 20
FILLER_STEPS = 12
FILLER_MESSAGES = 50
"""What a turn of `FILLER_STEPS` adds, as chat counts: its input, four messages a step, and its answer."""


def _http_reply(message, finish_reason):
    message = {"role": "assistant", "content": None} | message
    completion = {
        "id": "c",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": 60, "completion_tokens": 40, "total_tokens": 100},
    }
    body = json.dumps(completion).encode()
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
    return head + body


def _tool_call(tool):
    function = {"name": tool.__name__, "arguments": '{"city":"Oslo"}'}
    return {"id": f"call_{tool.__name__}", "type": "function", "function": function}


CALLS_THE_TOOLS = _http_reply({"tool_calls": [_tool_call(tool) for tool in TOOLS]}, "tool_calls")
GIVES_THE_ANSWER = _http_reply({"content": ANSWER}, "stop")
TOOL_RESULTS = [tool("Oslo").encode() for tool in TOOLS]


class Gate:
    """Passes the model's replies on, or while it is closed keeps them in `waiting`."""

    def __init__(self):
        self.waiting = []
        self._is_open = True

    def send(self, transport, reply):
        if self._is_open:
            transport.write(reply)
        else:
            self.waiting.append((transport, reply))

    def close(self):
        self._is_open = False

    def open(self):
        self._is_open = True
        for transport, reply in self.waiting:
            transport.write(reply)
        self.waiting.clear()


class Model(ends.Parsing):
    """Calls the three tools, and answers once it has their results.

    If the question is followed by `N rounds`, it calls them N times instead.
    """

    parser_type = httptools.HttpRequestParser

    def __init__(self, gate):
        self._gate = gate

    def on_message_complete(self):
        _, _, after_question = b"".join(self.parts).rpartition(QUESTION.encode())
        self.parts.clear()
        tool_steps = 1
        if after_question.startswith(b" "):
            tool_steps = int(after_question.split()[0])
        has_all_results = all(after_question.count(result) >= tool_steps for result in TOOL_RESULTS)
        self._gate.send(self.transport, GIVES_THE_ANSWER if has_all_results else CALLS_THE_TOOLS)


class Scallion:
    """A gateway that hosts the agent, and a client of it."""

    def __init__(self, gateway, http):
        self.process = gateway.process
        self._url = f"http://127.0.0.1:{gateway.port}/v1/agents/cities/turns"
        self._http = http

    async def turn(self, tool_steps=1, **fields):
        """Runs a turn in which the model calls the tools `tool_steps` times. Returns its session's id."""
        text = QUESTION if tool_steps == 1 else f"{QUESTION} {tool_steps} rounds"
        async with self._http.post(self._url, json={"input": text, **fields}) as response:
            result = await response.json()
        model_calls = result.get("usage", {}).get("requests")
        if result.get("output") != ANSWER or model_calls != tool_steps + 1:
            raise SystemExit(f"a wrong result: {result}")
        return result["session"]

    async def round(self, at_once, turns_each):
        async def caller():
            for _ in range(turns_each):
                await self.turn()

        await asyncio.gather(*(caller() for _ in range(at_once)))


class Peer:
    """Another framework, in a process that runs `agent_peers.py`."""

    def __init__(self, child):
        self.process = psutil.Process(child.pid)
        self._child = child

    async def round(self, at_once, turns_each):
        self._child.stdin.write(b"%d %d\n" % (at_once, turns_each))
        if await self._child.stdout.readline() != b"done\n":
            raise SystemExit("a framework failed")


async def start_scallion(running, folder, upstream, **overrides):
    config = proxy.config(upstream) | overrides
    config["teams"]["team"]["agents"] = ["cities"]
    config["tools"] = {tool.__name__: {"python": f"agent_tools:{tool.__name__}"} for tool in TOOLS}
    config["agents"] = {"cities": {"model": "fast", "instructions": INSTRUCTIONS, "tools": ["*"]}}
    log = running.enter_context((folder / "access.log").open("ab"))
    gateway = await launch_gateway(running, folder, config, CORES[-1], log)
    http = aiohttp.ClientSession(
        headers={"authorization": f"Bearer {work.KEY}"}, connector=aiohttp.TCPConnector(limit=0)
    )
    return Scallion(gateway, await running.enter_async_context(http))


async def start_peer(running, name, upstream):
    pipe = asyncio.subprocess.PIPE
    script = Path(__file__).with_name("agent_peers.py")
    process = await asyncio.create_subprocess_exec(
        sys.executable, script, name, upstream, stdin=pipe, stdout=pipe, env={}
    )
    running.push_async_callback(process.wait)
    running.callback(kill, process)
    pin(process.pid, CORES[-1])
    return Peer(process)


async def cpu_during(process, awaitable):
    """Returns the microseconds of CPU that `process` uses while `awaitable` runs."""
    before = cpu_microseconds(process)
    await awaitable
    return cpu_microseconds(process) - before


async def one_round(runners, at_once, turns_each):
    """Returns each runner's milliseconds of CPU for a turn."""
    costs = []
    for runner in runners:
        microseconds = await cpu_during(runner.process, runner.round(at_once, turns_each))
        costs.append(microseconds / 1000 / (at_once * turns_each))
    return costs


async def compare_frameworks(runners, loads):
    """Prints a column for each runner, by its name. The ratios are to the first."""
    print(
        "\nMilliseconds of CPU for a turn of two model calls and three tools; in brackets, times Scallion's"
    )
    print(f"{'at once':>8}" + "".join(f"{name:>26}" for name in runners))
    for at_once, turns_each in loads:
        await one_round(runners.values(), at_once, turns_each)  # This warms them up.
        rounds = [await one_round(runners.values(), at_once, turns_each) for _ in range(ROUNDS)]
        cells = []
        for column, median in enumerate(proxy.column_medians(rounds)):
            ratio = statistics.median(costs[column] / costs[0] for costs in rounds)
            cells.append(f"{median:.2f} ({ratio:.1f})")
        print(f"{at_once:8}" + "".join(f"{cell:>26}" for cell in cells))


async def many_at_once(scallion, gate):
    """Prints the gateway's memory as each wave of sessions waits for the model, and after it has ended."""

    def megabytes():
        return scallion.process.memory_info().rss / 1e6

    print(f"\n{SESSIONS:,} new sessions at once in one worker, five times over. Megabytes resident:")
    print(f"{'before':>8}{'all in their first model call':>31}{'after':>8}")
    for _ in range(WAVES):
        before = megabytes()
        gate.close()
        turns = asyncio.gather(*(scallion.turn() for _ in range(SESSIONS)))
        async with asyncio.timeout(60):
            while len(gate.waiting) < SESSIONS and not turns.done():
                await asyncio.sleep(0.05)
        during = megabytes()
        gate.open()
        await turns
        print(f"{before:8.0f}{during:31.0f}{megabytes():8.0f}")


async def long_sessions(scallion):
    """Prints how the CPU of a step, and of a turn, grows with the session's length."""
    print("\nA session's length, in microseconds of CPU")
    print(f"{'messages':>9}{'a step':>9}{'a turn of one step':>20}")
    rounds_by_length = {length: [] for length in SESSION_LENGTHS}
    for _ in range(ROUNDS):
        for length, rounds in rounds_by_length.items():
            rounds.append(await step_and_turn_cpu(scallion, length))
    for length, rounds in rounds_by_length.items():
        step, turn = proxy.column_medians(rounds)
        print(f"{length:9}{step:9.0f}{turn:20.0f}")


async def step_and_turn_cpu(scallion, length):
    """Measures a new session of `length` messages.

    A step's cost is what more steps add to a turn, and so leaves out the one read at the turn's start.
    """
    session = ""
    for _ in range(length // FILLER_MESSAGES):
        session = await scallion.turn(FILLER_STEPS, session=session)
    short_turn = await cpu_during(scallion.process, scallion.turn(0, session=session))
    long_turn = await cpu_during(scallion.process, scallion.turn(EXTRA_STEPS, session=session))
    return (long_turn - short_turn) / EXTRA_STEPS, short_turn


async def start_model(gate):
    """Serves the scripted model from this process, and returns its URL."""
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Model(gate), "127.0.0.1", 0, backlog=4096)
    _, port = server.sockets[0].getsockname()
    return f"http://127.0.0.1:{port}"


async def main(only_lone):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, hard_limit))
    gate = Gate()
    upstream = await start_model(gate)
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        shutil.copy(agent_tools.__file__, folder)
        on_sqlite = await start_scallion(running, folder, upstream)
        sdk_name = f"Agents SDK {version('openai-agents')}"
        sdk = await start_peer(running, "agents", upstream)
        if only_lone:
            pin(os.getpid(), CORES[0])
            await compare_frameworks({"Scallion, SQLite": on_sqlite, sdk_name: sdk}, [LONE])
            return
        redis = running.enter_context(Server(folder, "appendonly yes"))
        runners = {
            "Scallion, SQLite": on_sqlite,
            "Scallion, Redis": await start_scallion(running, folder, upstream, store=redis.url),
            sdk_name: sdk,
            f"LangChain {version('langchain')}": await start_peer(running, "langchain", upstream),
        }
        pin(os.getpid(), CORES[0])
        pin(redis.process.pid, CORES[0])
        await compare_frameworks(runners, [CROWD, LONE])
        await long_sessions(on_sqlite)
        await many_at_once(on_sqlite, gate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lone", action="store_true", help="measure only a lone turn, beside the Agents SDK")
    uvloop.run(main(parser.parse_args().lone))
