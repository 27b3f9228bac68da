"""The config that the stores in `stores/` were written under, and what is asked of one once it is open.

Gateways here run on the tests' fake clock, so nothing in a stored file grows old.
"""

import json
import sqlite3
from contextlib import closing

from tests.support import wire
from tests.support.agents import resume, says, turn
from tests.support.gateway import ADMIN_KEY, KEY, OTHER_KEY, PROVIDER_KEY, model
from tests.support.provider import reply

SESSIONS = (*wire.DIALECTS, "approval", "question")
TEAM_VIEWS = (
    "/v1/usage",
    "/v1/sessions",
    "/v1/memories?user=ada",
    *(f"/v1/sessions/{name}" for name in SESSIONS),
)
ADMIN_VIEWS = (
    "/admin/usage",
    "/admin/usage/report?by=day,team,key,model",
    "/admin/budgets",
    "/admin/keys",
    "/admin/approvals",
    "/admin/audit",
)
CACHED_PORT = 14_873
"""A cache's key includes the provider's address, so this one is fixed. Only the recording calls it."""
BUDGETED_SESSION = {"x-gateway-session": "budgeted"}
TOOLS = '''
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b
'''


def settings(folder, provider, *, recording=False):
    """For `start`. Each dialect has an agent of its name.

    After the recording, team b has no budget left: its cache answers it, or it is refused.
    """
    (folder / "stored_tools.py").write_text(TOOLS)
    agent = {"model": "m", "tools": ["add", "refund"], "memory": True, "questions": True}
    account = {"base_url": provider.url, "api_key": PROVIDER_KEY}
    guardrail = {"check": "patterns", "patterns": ["forbidden"], "at": "input"}
    return {
        "providers": {
            "p": account | {"dialects": list(wire.DIALECTS)},
            "messages_only": account | {"dialects": ["messages"]},
            "cached": {"base_url": f"http://127.0.0.1:{CACHED_PORT}/v1", "dialects": ["chat"]},
        },
        "models": {
            "m": model(),
            "translated": model(targets=[{"provider": "messages_only"}]),
            "cached": model(targets=[{"provider": "cached"}]),
        },
        "stack": ["metrics", {"guardrail": guardrail}, "team", "rate_limit", "budget", "timeout"],
        "tools": {"add": {"python": "stored_tools:add"}, "refund": {"python": "stored_tools:add"}},
        "policy": [{"tool": "refund", "effect": "require_approval"}],
        "agents": {dialect: agent | {"dialect": dialect} for dialect in wire.DIALECTS},
        "teams": {
            "a": {
                "agents": ["*"],
                "keys": {"k": {"secret": KEY}},
                "budget": [{"usd": "10/month"}, {"usd": "1/day", "per": "session"}],
            },
            "b": {
                "keys": {"k": {"secret": OTHER_KEY}},
                "stack": [{"cache": {"ttl": "1h"}}],
                "budget": {"usd": "1/month" if recording else "0/month"},
            },
        },
    }


def restore(path, folder, redis):
    """Returns the config's `store`."""
    if path.suffix == ".sql":
        with closing(sqlite3.connect(folder / "restored.db")) as connection:
            connection.executescript(path.read_text())
        return "sqlite:///restored.db"
    for command in json.loads(path.read_text()):
        redis.do(*(word.encode("latin-1") for word in command))
    return redis.url


async def read_everything(gateway, kept):
    """`kept` is what clients were given when the store was written."""
    views = {}
    for path in TEAM_VIEWS:
        views[path] = (await gateway.send(path, headers=BUDGETED_SESSION)).json
    for path in ADMIN_VIEWS:
        views[path] = (await gateway.send(gateway.admin_url + path, key=ADMIN_KEY)).json
    views["the issued key's usage"] = (await gateway.send("/v1/usage", key=kept["issued_key"])).json
    views["the revoked key's status"] = (await gateway.send("/v1/usage", key=kept["revoked_key"])).status
    return views


async def go_on(gateway, provider, kept):
    """Takes up everything that can be taken up. Returns how each ended, and what the provider was told."""
    done = {}

    def note(name, status):
        request = provider.seen[-1].json
        history = request.get("messages") or request["input"]
        instructions = request.get("system") or request.get("instructions")
        done[name] = {"status": status, "instructions": instructions, "history": history}

    provider.otherwise = says("Done.")
    for dialect in wire.DIALECTS:
        result = await turn(gateway, "And then?", agent=dialect, session=dialect)
        note(dialect, result["status"])
    note("question", (await resume(gateway, "question", answers="Red."))["status"])
    decision = {"decision": "approve"}
    await gateway.send(f"{gateway.admin_url}/admin/approvals/{kept['approval']}", decision, key=ADMIN_KEY)
    note("approval", (await resume(gateway, "approval"))["status"])
    history = [
        {"role": "user", "content": "Hi"},
        *kept["sealed_output"],
        {"role": "user", "content": "Go on."},
    ]
    response = await gateway.send("/v1/responses", {"model": "translated", "input": history})
    note("sealed reasoning", response.status)

    path = f"/v1/responses/{kept['response']}"
    provider.will(reply())
    done["a stored response"] = {
        "for its team": (await gateway.send(path)).status,
        "for another": (await gateway.send(path, key=OTHER_KEY)).status,
    }
    for stream in (False, True):
        response = await gateway.call(model="cached", key=OTHER_KEY, stream=stream)
        outcome = response.headers["x-gateway-cache"]
        body = response.body.decode() if outcome == "hit" else None
        done[f"a cached call with stream={stream}"] = {"cache": outcome, "body": body}
    return done
