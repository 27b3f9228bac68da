"""What team A does in each case.

A case's `prepare` builds its requests and whatever must be stored, and returns the coroutine that acts.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from bench.neighbours.heavy_team import CHAT, admin_get, head, post
from bench.processes import ADMIN_KEY

MIB = 2**20
MAX_CALLS = 500
SCRAPED_TEAMS = 2_000
SCRAPED_MODELS = [f"fast-{number}" for number in range(5)]
_TURNS = "/v1/agents/helper/turns"


@dataclass(frozen=True, kw_only=True)
class Case:
    says: str
    prepare: Callable
    config: dict = field(default_factory=dict)
    """Top-level keys to add."""
    team: dict = field(default_factory=dict)
    """Keys to add to team A."""
    max_buffered: int = 256 * MIB
    on_redis: bool = False
    more_teams: int = 0


def chat(model="plain", text="Hello.", **fields):
    return post(CHAT, {"model": model, "messages": [{"role": "user", "content": text}], **fields})


def _large_tool_result():
    rows = "Order 4411-2290 of ann@example.com, +1 202 555 0143, shipped 2030-01-15. " * 27_500
    call = {"id": "c", "type": "function", "function": {"name": "orders", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": rows},
    ]
    return post(CHAT, {"model": "plain", "messages": messages})


async def _uploads(team):
    return team.repeat(head("POST", CHAT, 32 * MIB) + b'{"model":', 32)


async def _sent_uploads(team):
    return team.repeat(head("POST", CHAT, 32 * MIB) + b" " * (31 * MIB), 32)


async def _many_uploads(team):
    return team.repeat(head("POST", CHAT, 1000) + b'{"model":', MAX_CALLS)


async def _unread_replies(team):
    return team.leave(chat("huge"), 12)


async def _tool_results(team):
    await team.call_each([chat()])
    return team.repeat(_large_tool_result(), 16)


async def _quoted_json(team):
    row = '{"type":"image_url","data":{"id":7,"tags":["a","b"]}},'
    return team.repeat(chat(text=row * (32_000_000 // len(json.dumps(row)[1:-1]))), 4)


async def _many_messages(team):
    pair = [{"role": "user", "content": "And then?"}, {"role": "assistant", "content": "It went on."}]
    return team.repeat(post(CHAT, {"model": "translated", "messages": [*pair * 30_000, pair[0]]}), 2)


async def _unread_streams(team):
    return team.leave(chat("endless", stream=True), 30)


async def _flood(team):
    await team.call_each([chat()])
    return team.repeat(chat(), 256, pause=0)


async def _scrape(team):
    body = {"messages": [{"role": "user", "content": "Hello."}]}
    await team.call_each(
        post(CHAT, body | {"model": model}, key=key_of_other(number))
        for number in range(SCRAPED_TEAMS)
        for model in SCRAPED_MODELS
    )
    return team.repeat(admin_get("/metrics"), 1, team.admin_port, pause=0.5)


def key_of_other(number):
    return f"sk-other-{number:016}"


async def _refused_turns(team):
    await team.call_each([chat()])
    return team.repeat(post(_TURNS, {"input": "word " * 200_000}), 4, pause=0)


async def _session_reads(team):
    await team.call_each([post(_TURNS, {"input": "Go on.", "session": "long"})] * 20)
    return team.repeat(head("GET", "/v1/sessions/long"), 20)


async def _long_session(team):
    turn = post("/v1/agents/brief/turns", {"input": "word " * 100, "session": "long"})
    await team.call_each([turn] * 1_250)
    return team.repeat(turn, 1, pause=0)


async def _flex(team):
    return team.repeat(chat("fast", service_tier="flex"), 2)


async def _own_timeout(team):
    return team.repeat(chat("fast", reasoning_effort="high"), 4)


async def _report(team):
    today = datetime.now(UTC).date()
    used = {"requests": 1, "input_tokens": 9, "output_tokens": 9, "nano_usd": 9, "estimated_nano_usd": 0}
    used |= {"type": "usage", "key": "k", "model": "m", "cache_read_tokens": 0, "cache_write_tokens": 0}
    files = []
    for first in range(0, 365, 5):
        rows = [
            used | {"day": str(today - timedelta(days=day)), "team": f"team-{number}"}
            for day in range(first, first + 5)
            for number in range(1000)
        ]
        header = {"type": "scallion-ledger", "version": 1, "ledger": "last-year"}
        lines = "\n".join(map(json.dumps, [header, *rows, {"type": "end", "records": len(rows)}]))
        files.append(head("POST", "/admin/ledger", len(lines), ADMIN_KEY) + lines.encode())
    await team.call_each(files, team.admin_port)
    path = f"/admin/usage/report?team=team-7&by=day&from={today - timedelta(days=364)}&to={today}"
    return team.repeat(admin_get(path), 1, team.admin_port)


_ONE_A_DAY = {"limits": {"requests": "1/day"}}
_ONE_AT_ONCE = {"limits": {"concurrency": 1}}
_PII = {"guardrail": {"check": "pii", "action": "redact", "at": "input"}}
_WITH_PII = {"stack": ["metrics", _PII, "team", "rate_limit", "budget", "retry", "timeout"]}
_REPORT = "reads its report, beside a year of 1,000 teams"

CASES = {
    "uploads": Case(
        says="begins 32 uploads of 32 MiB", prepare=_uploads, team=_ONE_AT_ONCE, max_buffered=1024 * MIB
    ),
    "sent-uploads": Case(says="sends most of each of them", prepare=_sent_uploads),
    "many-uploads": Case(
        says="begins `max_calls` uploads",
        prepare=_many_uploads,
        team=_ONE_AT_ONCE,
        config={"max_calls": MAX_CALLS},
    ),
    "unread-replies": Case(
        says="leaves twelve 82 MB replies unread", prepare=_unread_replies, max_buffered=64 * MIB
    ),
    "pii-refused": Case(
        says="sends sixteen 2 MB tool results to redact, out of requests",
        prepare=_tool_results,
        team=_ONE_A_DAY,
        config=_WITH_PII,
    ),
    "pii": Case(says="sends the same, with requests left", prepare=_tool_results, config=_WITH_PII),
    "quoted-json": Case(says="sends four 32 MB prompts that quote JSON", prepare=_quoted_json),
    "translation": Case(says="sends 60,000 messages to translate", prepare=_many_messages),
    "unread-streams": Case(says="leaves 30 fast streams unread", prepare=_unread_streams),
    "flood": Case(says="floods with refused calls, on 256 connections", prepare=_flood, team=_ONE_A_DAY),
    "scrape": Case(says="scrapes 2,000 teams on 5 models", prepare=_scrape, more_teams=SCRAPED_TEAMS),
    "refused-turns": Case(
        says="keeps sending 1 MB turns, out of requests",
        prepare=_refused_turns,
        team=_ONE_A_DAY,
        on_redis=True,
    ),
    "session-reads": Case(
        says="reads its 20 MB session twenty times at once", prepare=_session_reads, on_redis=True
    ),
    "long-session": Case(says="adds turns to a compacted session of 2,500 messages", prepare=_long_session),
    "flex": Case(says="is refused `flex` for ten minutes", prepare=_flex),
    "own-timeout": Case(
        says="misses its own 200 ms timeout",
        prepare=_own_timeout,
        team={"stack": [{"timeout": {"first_event": "200ms"}}]},
    ),
    "report": Case(says=_REPORT, prepare=_report),
    "redis-report": Case(says=f"{_REPORT}, on Redis", prepare=_report, on_redis=True),
}
