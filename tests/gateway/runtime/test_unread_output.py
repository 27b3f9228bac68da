"""Nobody reads the one pipe that holds stdout and stderr."""

import asyncio
import io
import json
import os
import re
import threading
from contextlib import asynccontextmanager, suppress

import psutil
import pytest

from gateway.telemetry.access_log import AccessLog
from gateway.telemetry.record import RequestRecord
from tests.support.gateway import NO_RETRY, SCALLION, Client, new_session, until

NOISY_LAYER = """
import logging, sys, warnings

own = logging.getLogger("own")
own.addHandler(logging.StreamHandler())

async def noisy(ctx, next):
    own.error("a line of a user's logger")
    warnings.warn(ctx.request_id)
    print("printed", flush=True)
    sys.stderr.write(("x" * 999 + "\\n") * 1000)
    return await next(ctx)
"""


@asynccontextmanager
async def on_one_pipe(path, blocking):
    """A gateway whose output is read only until it serves. It has the pipe as `output`."""
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    process = await asyncio.create_subprocess_exec(
        SCALLION, "serve", "--config", path, stdout=writing, stderr=writing, env={}
    )
    os.close(writing)
    with open(reading, "rb") as output:
        try:
            line = await asyncio.to_thread(next, (line for line in output if b"serving on" in line))
            async with new_session() as http, asyncio.timeout(40):
                client = Client(*re.findall(r"http://[\d.]+:\d+", line.decode()), http)
                client.process, client.output = process, output
                yield client
        finally:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for each in [*psutil.Process(process.pid).children(), process]:
                    each.kill()
            await process.wait()


@pytest.fixture
def noisy_stack(tmp_path):
    (tmp_path / "noise.py").write_text(NOISY_LAYER)
    return ["noise:noisy", *NO_RETRY]


@pytest.mark.slow
async def test_workers_and_their_supervisor_serve_are_replaced_and_stop(write_config, redis, noisy_stack):
    path = write_config(stack=noisy_stack, workers=2, store=redis.url)
    async with on_one_pipe(path, blocking=True) as gateway:
        assert await gateway.statuses(12) == [200] * 12
        assert await gateway.metric("gateway_log_dropped_total") >= 3_000
        psutil.Process(gateway.process.pid).children()[0].kill()  # which the supervisor logs
        await until(lambda: gateway.metric("gateway_worker_restarts_total"))
        assert await gateway.statuses(2) == [200] * 2
        gateway.process.terminate()
        assert await gateway.process.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize("blocking", [True, False])
async def test_a_reader_that_comes_back_gets_or_is_told_of_every_line(write_config, noisy_stack, blocking):
    async with on_one_pipe(write_config(stack=noisy_stack), blocking) as gateway:
        assert await gateway.statuses(8) == [200] * 8
        dropped = await gateway.metric("gateway_log_dropped_total")
        reading = asyncio.create_task(asyncio.to_thread(gateway.output.read))
        gateway.process.terminate()
        lines = (await reading).decode().splitlines()
    assert (dropped, lines.count("x" * 999), lines.count("printed")) == (4_000, 4_000, 8)
    assert "scallion: 4000 lines were dropped, since nobody took them" in lines
    assert [json.loads(line)["status"] for line in lines if line.startswith("{")] == [200] * 8


def test_a_full_access_log_drops_the_lines_of_the_team_that_filled_it(monkeypatch):
    monkeypatch.setattr("gateway.telemetry.access_log.MAX_UNWRITTEN", 20)
    written = threading.Event()

    class Output(io.BytesIO):
        def write(self, data):
            written.set()
            return super().write(data)

    def add(team, count):
        for _ in range(count):
            record = RequestRecord.begin("id", "route")
            record.team = team
            access_log.add(record)

    access_log = AccessLog(output := Output())
    add("a", 100)
    add("b", 3)
    with access_log:
        written.wait(5)
        add("a", 2)
    teams = [json.loads(line)["team"] for line in output.getvalue().splitlines()]
    assert (teams, access_log.dropped) == (["a"] * 10 + ["b"] * 3 + ["a"] * 2, 90)
