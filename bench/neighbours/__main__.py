"""Runs the cases, and prints B's errors and p99 and the gateway's memory. Exits with 1 if a case misses."""

import asyncio
import json
import resource
import socket
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import uvloop

from bench import ends, work
from bench.neighbours import heavy_team
from bench.neighbours.cases import CASES, SCRAPED_MODELS, key_of_other
from bench.processes import kill, launch_gateway
from tests.support.servers import Server

CALLS_PER_SECOND = 100
SECONDS_ALONE = 2
SECONDS_BESIDE = 5
MOST_ADDED_MS = 50
MEMORY_MARGIN = 150_000_000
OPEN_FILES = 8192

_QUIET_REQUEST = work.request(12_000)
_CALL_TIMEOUT_SECONDS = 20
_THINKING_SECONDS = 1
_FLEX_ERROR = b'{"error":{"message":"Resource unavailable.","code":"resource_unavailable"}}'
_FLEX_REFUSAL = (
    b"HTTP/1.1 429 Too Many Requests\r\nContent-Type: application/json\r\nRetry-After: 600\r\n"
    b"Content-Length: %d\r\n\r\n%b" % (len(_FLEX_ERROR), _FLEX_ERROR)
)


class SharedProvider(ends.Provider):
    """Serves both teams. It has no room for `flex`, and thinks for a second when asked to."""

    def on_message_complete(self):
        body = b"".join(self.parts)
        if b'"flex"' in body:
            self.parts.clear()
            self.transport.write(_FLEX_REFUSAL)
        elif b'"reasoning_effort"' in body:
            asyncio.get_running_loop().call_later(_THINKING_SECONDS, self._answer_if_open)
        else:
            super().on_message_complete()

    def _answer_if_open(self):
        if not self.transport.is_closing():
            super().on_message_complete()


class Result(NamedTuple):
    errors: int
    p99_ms: float


def config(case, shared_port, heavy_port):
    """The standby's answer is not the first target's, so a call of B's that is moved counts as an error."""
    price = {"input": 1, "output": 4}
    providers = {"shared": _provider(f"{shared_port}/v1", "chat")}
    models = {}
    for name in ("plain", "huge", "long", "endless", "translated"):
        providers[name] = _provider(f"{heavy_port}/{name}/v1", "messages" if name == "translated" else "chat")
        models[name] = {"targets": [{"provider": name}], "price": price}
    for name in SCRAPED_MODELS:
        models[name] = models["plain"]
    models["small"] = models["plain"] | {"context_window": 8_000}
    models["fast"] = {"targets": [{"provider": "shared"}, {"provider": "long", "weight": 0}], "price": price}

    teams = {
        "a": {"keys": {"key": {"secret": heavy_team.KEY}}, "agents": ["helper", "brief"], **case.team},
        "b": {"keys": {"key": {"secret": work.KEY}}, "limits": {"requests": "1M/min"}},
    }
    for number in range(case.more_teams):
        keys = {"key": {"secret": key_of_other(number)}}
        teams[f"team-{number}"] = {"keys": keys, "budget": {"usd": "100/month"}}
    agents = {
        "helper": {"model": "long", "instructions": "Help."},
        "brief": {"model": "small", "instructions": "Help."},
    }
    sections = {"providers": providers, "models": models, "teams": teams, "agents": agents}
    return sections | {"max_buffered": case.max_buffered} | case.config


def _provider(address, dialect):
    return {"base_url": f"http://127.0.0.1:{address}", "dialects": [dialect], "api_key": "sk-made-up"}


async def quiet_calls(port, seconds):
    """Sends B's calls on time, however many are unanswered. A call that finds no connection opens one."""
    idle = []

    async def timed_call():
        began = time.perf_counter()
        answer = None
        with suppress(TimeoutError, OSError):
            async with asyncio.timeout(_CALL_TIMEOUT_SECONDS):
                caller = idle.pop() if idle else await ends.connect(port)
                answer = await caller.call(_QUIET_REQUEST)
        succeeded = answer == (200, work.REPLY)
        if succeeded:
            idle.append(caller)
        return succeeded, time.perf_counter() - began

    calls = []
    start = time.perf_counter()
    for number in range(CALLS_PER_SECOND * seconds):
        await asyncio.sleep(start + number / CALLS_PER_SECOND - time.perf_counter())
        calls.append(asyncio.create_task(timed_call()))
    successes, waits = zip(*await asyncio.gather(*calls), strict=True)
    for caller in idle:
        caller.transport.close()
    p99 = statistics.quantiles(waits, n=100, method="inclusive")[98]
    return Result(errors=successes.count(False), p99_ms=1000 * p99)


async def sample_memory(process, samples):
    """Keeps noting the resident memory of the gateway and of any processes that it has started."""
    while True:
        with suppress(psutil.NoSuchProcess):
            samples.append(sum(each.memory_info().rss for each in [process, *process.children(True)]))
        await asyncio.sleep(0.05)


async def start_heavy_team(running, name, gateway, provider_socket):
    arguments = (name, gateway.port, gateway.admin_port, provider_socket.fileno())
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "bench.neighbours.heavy_process", *map(str, arguments)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        pass_fds=[provider_socket.fileno()],
    )
    running.push_async_callback(process.wait)
    running.callback(kill, process)
    if not await process.stdout.readline():
        raise SystemExit(f"{name}: team A could not prepare")
    return process


async def run_case(name, shared_port):
    """Prints the case's row, and returns whether it kept within the bounds."""
    case = CASES[name]
    async with AsyncExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        provider_socket = running.enter_context(socket.create_server(("127.0.0.1", 0)))
        its_config = config(case, shared_port, provider_socket.getsockname()[1])
        if case.on_redis:
            its_config["store"] = running.enter_context(Server(folder, "maxmemory 200mb")).url
        gateway = await launch_gateway(running, folder, its_config)
        heavy = await start_heavy_team(running, name, gateway, provider_socket)

        await quiet_calls(gateway.port, 1)  # This warms it up.
        alone = await quiet_calls(gateway.port, SECONDS_ALONE)
        memory = []
        running.callback(asyncio.create_task(sample_memory(gateway.process, memory)).cancel)
        heavy.stdin.write(b"\n")
        beside = await quiet_calls(gateway.port, SECONDS_BESIDE)
        heavy.stdin.close()
        statuses = json.loads(await heavy.stdout.readline())

    errors = alone.errors + beside.errors
    bound = case.max_buffered + MEMORY_MARGIN
    kept = not errors and beside.p99_ms - alone.p99_ms <= MOST_ADDED_MS and max(memory) <= bound
    figures = f"{errors:7}{alone.p99_ms:8.1f}{beside.p99_ms:9.1f}{max(memory) / 1e6:8.0f}{bound / 1e6:7.0f}"
    answers = " ".join(f"{status}:{count}" for status, count in sorted(statuses.items()))
    print(f"{name:15}{figures}  {'ok' if kept else 'MISSED':7}A {case.says}. {answers}", flush=True)
    return kept


async def main(names):
    server = await asyncio.get_running_loop().create_server(SharedProvider, "127.0.0.1", 0, backlog=1024)
    _, port = server.sockets[0].getsockname()
    print("B's errors, its p99 in ms, the gateway's peak MB, and the statuses that A got")
    print(f"{'':15}{'errors':>7}{'alone':>8}{'beside':>9}{'MB':>8}{'bound':>7}")
    return all([await run_case(name, port) for name in names])


if __name__ == "__main__":
    chosen = sys.argv[1:] or list(CASES)
    if not set(chosen) <= set(CASES):
        sys.exit(f"the cases are: {' '.join(CASES)}")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(OPEN_FILES, most), most))
    sys.exit(0 if uvloop.run(main(chosen)) else 1)
