"""Codex and Claude Code, unchanged, through a long session on providers of other dialects.

The providers refuse what the real ones refuse. Each session runs once, and the tests read what they saw.
"""

import base64
import json
from dataclasses import dataclass

import pytest

from tests.outside.agent_programs import run_isolated
from tests.outside.prompts import first_change, pieces, spoken
from tests.outside.scripted_model import FINDING, SUBTASK
from tests.outside.session_run import PROVIDERS
from tests.outside.sessions import NOTE, PDF, PNG
from tests.support import wire
from tests.support.strict import violation
from tests.support.strict.shapes import objects_in

pytestmark = [pytest.mark.coding_agents, pytest.mark.timeout(600)]

CODEX = (
    "codex on messages, then chat",
    "codex on messages, then responses",
    "codex on chat, then messages",
    "codex on template, then chat",
)
CLAUDE = (
    "claude on responses, then messages",
    "claude on chat, then responses",
    "claude on template, then chat",
)
only_codex = pytest.mark.parametrize("session", CODEX, indirect=True)
only_claude = pytest.mark.parametrize("session", CLAUDE, indirect=True)
both = pytest.mark.parametrize("session", CODEX + CLAUDE, indirect=True)


@dataclass(repr=False)
class Session:
    agent: str
    rules: str
    runs: dict
    log: list

    def calls(self, run=None, asker=None):
        runs = [self.runs[run]] if run else self.runs.values()
        return [call for each in runs for call in each["calls"] if asker in (None, call["asker"])]


@pytest.fixture(scope="module")
def played():
    return {}


@pytest.fixture
def session(request, played, tmp_path):
    if request.param not in played:
        agent, _, primary, _, standby = request.param.replace(",", "").split()
        run_isolated("tests.outside.session_run", agent, primary, standby, home=tmp_path, seconds=400)
        seen = json.loads((tmp_path / "session.json").read_text())
        played[request.param] = Session(
            agent, primary, {run["name"]: run for run in seen["runs"]}, seen["log"]
        )
    return played[request.param]


def heard(call):
    return "".join(spoken(call["body"]))


def parts(call, *kinds):
    return json.dumps([part for part in objects_in(call["body"]) if part.get("type") in kinds])


@both
def test_no_provider_refuses_a_request(session):
    assert [call["violation"] for call in session.calls() if call["violation"]] == []


@both
def test_every_turn_reaches_its_answer(session):
    for name, run in session.runs.items():
        assert run["unmade"] == 0, (name, run["said"])
        if (session.agent, name) != ("codex", "overflow"):
            assert (run["exit"], wire.TEXT in run["said"]) == (0, True), (name, run["said"])
    failed = [line["status"] for line in session.log if line["attempts"] and line["status"] != 200]
    assert failed == [400 for call in session.calls() if call["failure"] == "overflow"]


@both
def test_each_prompt_begins_with_the_one_before_it_at_that_provider_and_model(session):
    """So the cache outlasts a failover too. A compaction starts anew, as does a tool that a search adds."""
    latest = {}
    changes = []
    compared = 0
    for name, run in session.runs.items():
        for number, call in enumerate(run["calls"]):
            if call["asker"] == "summary" or (name, number) == ("tool search", 1):
                latest.clear()
            conversation = (call["asker"], call["provider"], call["body"]["model"])
            prompt = pieces(call["dialect"], call["body"])
            if conversation in latest:
                compared += 1
                changes.append((name, number, first_change(latest[conversation], prompt)))
            latest[conversation] = prompt
    assert [each for each in changes if each[2]] == []
    assert compared > len(session.calls()) / 2


@both
def test_reasoning_returns_to_its_own_provider_and_no_other(session):
    *earlier, last = session.calls("work", "main")
    assert all(call["signature"] in json.dumps(last["body"]) for call in earlier if call["signature"])
    for call in session.calls():
        sent = json.dumps(call["body"])
        others = [each["signature"] for each in session.calls() if each["provider"] != call["provider"]]
        assert [each for each in ("SCALLION_SEALED", *others) if each and each in sent] == []


@both
def test_a_sub_agent_gets_its_task_and_reports_back(session):
    first, second = session.calls("work", "sub-agent")
    assert SUBTASK in heard(first)
    assert heard(second).count(NOTE) == heard(first).count(NOTE) + 1
    assert FINDING in heard(session.calls("work", "main")[-1])


@both
def test_an_image_arrives_as_an_image(session):
    assert PNG in parts(session.calls("work", "main")[-1], "image", "input_image", "image_url")


@only_claude
def test_a_pdf_arrives_as_a_file_or_is_said_to_be_left_out(session):
    call = session.calls("work", "main")[-1]
    if session.rules == "template":
        assert "left out" in heard(call)
    else:
        assert base64.b64encode(PDF).decode() in parts(call, "file", "input_file")


@only_codex
def test_a_pdf_that_codex_prints_and_a_patch_that_it_applies_are_seen(session):
    said = heard(session.calls("work", "main")[-1])
    assert ("%PDF-1.4" in said, "A count.txt" in said) == (True, True)


@both
def test_an_overloaded_provider_is_stood_in_for_in_the_middle_of_a_turn(session):
    calls = session.calls("failover")
    assert [(call["provider"], call["failure"]) for call in calls[:3]] == [
        ("primary", ""),
        ("primary", "overloaded"),
        ("standby", ""),
    ]
    assert FINDING in heard(calls[2])
    # Codex repeats a Responses provider's encrypted reasoning, which keeps it there until it compacts.
    stays = (session.agent, calls[2]["dialect"]) == ("codex", "responses")
    assert calls[-1]["provider"] == ("standby" if stays else "primary")
    assert {call["provider"] for call in session.calls("compaction")} == {"primary"}


@both
def test_a_full_context_is_compacted(session):
    before, *_, summary, after, _ = session.calls("compaction")
    assert (before["asker"], summary["asker"]) == ("main", "summary")
    assert "the beans were counted" in heard(after)
    assert len(heard(after)) < len(heard(summary))


@both
def test_an_overflow_makes_it_compact(session):
    calls = session.calls()
    overflow = [call["failure"] for call in calls].index("overflow")
    assert (calls[overflow]["asker"], calls[overflow + 1]["asker"]) == ("main", "summary")


@both
def test_another_model_carries_on(session):
    calls = session.calls("model", "main")
    assert {call["body"]["model"] for call in calls} == {PROVIDERS[session.rules][2][1]}
    assert "the beans were counted" in heard(calls[0])
    assert heard(calls[-1]).count(NOTE) == heard(calls[0]).count(NOTE) + len(calls) - 1


@both
def test_a_tool_that_a_search_finds_can_be_called(session):
    first, *_, last = session.calls("tool search")
    found, result = {"codex": ("get_goal", "remainingTokens"), "claude": ("CronList", "No scheduled jobs")}[
        session.agent
    ]
    assert [found in json.dumps(call["body"]["tools"]) for call in (first, last)] == [False, True]
    assert result in heard(last)


@only_codex
def test_a_change_of_sandbox_is_told_after_what_came_before(session):
    (call,) = session.calls("sandbox")
    said = heard(call)
    assert said.index(FINDING) < said.index("`sandbox_mode` is `workspace-write`")


@pytest.mark.parametrize("session", CODEX[:1], indirect=True)
def test_claude_keeps_its_thinking_and_its_cache_through_a_change_of_sandbox(session):
    """The thinking is still good where Claude is not told to drop what is stale."""
    (call,) = session.calls("sandbox")
    body = call["body"] | {"thinking": {"type": "adaptive"}}
    assert session.calls("work", "main")[-1]["signature"] in json.dumps(body)
    assert violation("messages", body["model"], body, own_signatures=True) is None
    assert "cache_control" in body["messages"][-1]["content"][-1]


@only_codex
def test_codex_waits_through_pings_for_longer_than_its_idle_timeout(session):
    assert (session.runs["pings"]["exit"], len(session.calls("pings"))) == (0, 1)


@pytest.mark.parametrize("session", ["codex-as-openai on messages, then responses"], indirect=True)
def test_a_compaction_that_codex_asks_the_gateway_for_serves_every_provider(session):
    calls = session.calls()
    assert (session.runs["compaction"]["exit"], [call["violation"] for call in calls]) == (0, [None] * 6)
    assert (calls[2]["asker"], calls[-1]["provider"]) == ("summary", "standby")
    assert all("the beans were counted" in heard(call) for call in calls[3:])
