"""Where a job runs, whose turn it is, and what becomes of a job that nobody waits for."""

import asyncio
import os
import threading
import time

import psutil
import pytest

from middleware import Refusal, Request
from middleware.fair_slots import FairSlots
from middleware.offload import LARGE, MAX_WAITING, SMALL, NotDone, in_a_thread, offload
from tests.support.children import burn, never_end, next_child_frozen
from tests.support.gateway import until

slow = pytest.mark.slow


async def test_teams_take_turns_at_a_slot():
    slots = FairSlots(1)
    order = []

    async def use(team):
        await slots.acquire(team)
        order.append(team)
        await asyncio.sleep(0)
        slots.release(team)

    await asyncio.gather(*map(use, "aaaabbc"))
    assert "".join(order) == "abcabaa"


@pytest.mark.parametrize("cancelled", ["before", "after"])
async def test_a_waiter_that_is_cancelled_around_its_turn_passes_the_slot_on(cancelled):
    slots = FairSlots(1)
    await slots.acquire("a")
    leaving, staying = (asyncio.create_task(slots.acquire(team)) for team in "bc")
    await asyncio.sleep(0)
    if cancelled == "before":
        leaving.cancel()
    slots.release("a")
    leaving.cancel()
    await asyncio.wait_for(staying, 5)
    assert leaving.cancelled() and slots.waiting("b") == 0


async def test_another_team_is_served_amid_a_flood_of_middling_jobs():
    order = []

    async def job(team):
        assert await offload(team, SMALL + 1, burn, 0.004) == os.getpid()
        order.append(team)

    await asyncio.gather(*map(job, "aaaaab"))
    assert "".join(order) == "abaaaa"


@slow
async def test_a_team_whose_middling_job_proves_slow_leaves_the_loop():
    assert await offload("a", LARGE, burn, 0.03) == os.getpid()
    assert await offload("a", LARGE, os.getpid) != os.getpid()
    assert await offload("a", SMALL, os.getpid) == os.getpid()
    assert await offload("b", LARGE, os.getpid) == os.getpid()


@slow
async def test_a_pause_of_the_process_is_not_taken_for_a_slow_job():
    for _ in range(2):
        await offload("a", SMALL + 1, time.sleep, 0.03)
    assert await offload("a", SMALL + 1, burn, 0.03) == os.getpid()
    assert await offload("a", SMALL + 1, os.getpid) != os.getpid()


@slow
async def test_a_body_comes_back_as_itself_and_a_refusal_whole():
    body = b'{"model": "m", "n": 2}'
    request = await offload("a", LARGE + 1, Request, body)
    assert request.body is body and request.get("n") == 2
    with pytest.raises(Refusal) as refused:
        await offload("a", LARGE + 1, Request, b"[]")
    assert (refused.value.status, refused.value.code) == (400, "invalid_request")
    assert str(refused.value) == refused.value.message == "The request body must be a JSON object."


@slow
async def test_a_teams_queue_is_bounded_and_holds_up_no_other():
    async with next_child_frozen() as taken:
        jobs = [asyncio.create_task(offload("a", LARGE + 1, abs, -n)) for n in range(MAX_WAITING + 1)]
        await taken()
        with pytest.raises(NotDone, match="already has 1,000") as refused:
            await offload("a", LARGE + 1, abs, 0)
        assert refused.value.status == 429
        assert await offload("b", LARGE + 1, abs, -7) == 7
        assert not any(job.done() for job in jobs)
        for job in jobs[1:-1]:
            job.cancel()
    assert [await jobs[0], await jobs[-1]] == [0, MAX_WAITING]


@slow
async def test_a_job_ends_when_its_caller_leaves(tmp_path):
    pid_file = tmp_path / "pid"
    job = asyncio.create_task(offload("a", LARGE + 1, never_end, pid_file))
    await until(lambda: pid_file.exists() and pid_file.read_text())
    job.cancel()
    assert await asyncio.wait_for(offload("a", LARGE + 1, abs, -1), 20) == 1
    assert not psutil.pid_exists(int(pid_file.read_text()))


@slow
async def test_a_child_that_dies_fails_only_its_own_job(caplog):
    with pytest.raises(NotDone, match="ended") as refused:
        await offload("a", LARGE + 1, os._exit, 1)
    assert refused.value.status == 503 and "a child process failed" in caplog.text
    idle = psutil.Process(await offload("a", LARGE + 1, os.getpid))
    idle.kill()
    await until(lambda: idle.status() == psutil.STATUS_ZOMBIE and idle.num_threads() == 1)
    assert await offload("a", LARGE + 1, abs, -1) == 1


@slow
async def test_a_child_gives_way_to_its_parent_and_misses_a_terminals_signals():
    child = await offload("a", LARGE + 1, os.getpid)
    assert psutil.Process(child).nice() == min(psutil.Process().nice() + 10, 19)
    assert (os.getsid(child), os.getpgid(child)) == (os.getsid(0), child)  # niceness counts within a session


async def test_a_team_has_its_thread_until_the_work_ends_though_its_caller_left():
    gate = threading.Event()
    abandoned = asyncio.create_task(in_a_thread("a", gate.wait, 10))
    await asyncio.sleep(0)
    abandoned.cancel()
    following = asyncio.create_task(in_a_thread("a", gate.is_set))
    assert await in_a_thread("b", gate.is_set) is False
    gate.set()
    assert await following is True
