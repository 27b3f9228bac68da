"""Codex and Claude Code, unchanged, against a scripted provider."""

import json

import pytest

from tests.outside.agent_programs import run_isolated
from tests.support import wire

pytestmark = [pytest.mark.coding_agents, pytest.mark.timeout(600)]

AGENTS = ("claude", "codex", "codex as OpenAI")


def run(agent, budget, home):
    return json.loads(run_isolated("tests.outside.agent_run", agent, budget, home=home, seconds=150))


@pytest.mark.parametrize("agent", AGENTS)
def test_it_finishes_a_task_with_a_tool_and_is_metered_by_session(agent, tmp_path):
    got = run(agent, "20/day", tmp_path)
    assert (got["exit"], wire.TEXT in got["said"], got["ran"], got["leaked"]) == (0, True, True, False), got[
        "said"
    ]
    assert got["usage"]["usd"] == pytest.approx(0.00187 * got["served"])
    (session,) = {line["session"] for line in got["log"] if line["status"] == 200 and line["attempts"]}
    assert session
    assert (426 in [line["status"] for line in got["log"]]) == (agent == "codex as OpenAI")


@pytest.mark.parametrize("agent", AGENTS[:2])
def test_a_spent_budget_stops_it_after_one_request(agent, tmp_path):
    got = run(agent, "0/day", tmp_path)
    assert (got["exit"] != 0, got["served"]) == (True, 0)
    assert [line["code"] for line in got["log"] if line["route"].startswith("POST")] == ["insufficient_quota"]


@pytest.mark.parametrize("agent", ["claude on /mcp", "codex on /mcp"])
def test_it_calls_a_tool_through_the_mcp_endpoint(agent, tmp_path):
    got = run(agent, "20/day", tmp_path)
    assert (got["exit"], got["ran"], got["leaked"]) == (0, True, False), got["said"]
    assert [(line["tool"], line["tool_outcome"]) for line in got["log"] if "tool" in line] == [
        ("repeat", "ok")
    ]


@pytest.mark.parametrize(
    "agent",
    [
        "claude through chat",
        "claude through responses",
        "codex through messages",
        "codex through chat",
        "codex with its default model through messages",
    ],
)
def test_it_finishes_a_task_with_a_tool_on_a_provider_of_another_dialect(agent, tmp_path):
    got = run(agent, "20/day", tmp_path)
    assert (got["exit"], wire.TEXT in got["said"], got["ran"]) == (0, True, True), got["said"]
    assert (got["dialects"], {line["status"] for line in got["log"] if line["attempts"]}) == (
        [agent.split()[-1]],
        {200},
    )
    assert got["usage"]["usd"] == pytest.approx(0.00187 * got["served"])
