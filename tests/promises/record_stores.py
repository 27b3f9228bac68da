"""Writes `stores/VERSION/`. Run it once, in a checkout of a release, and never again for that release:

    pytest tests/promises/record_stores.py

For each kind of store it keeps a dump, and what that release itself answered after opening the dump.
"""

import json
import sqlite3
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.promises.stored import BUDGETED_SESSION, CACHED_PORT, go_on, read_everything, restore, settings
from tests.support import wire
from tests.support.agents import calls, says, turn
from tests.support.gateway import ADMIN_KEY, OTHER_KEY, until
from tests.support.oversight import admin, pending
from tests.support.provider import Provider

FOLDER = Path(__file__).parent / "stores" / version("scallion")
SUM = {"a": 1, "b": 2}


async def fill(gateway, provider):
    """Returns what clients would keep."""
    kept = {}
    issued = await admin(gateway, "keys", {"team": "a", "name": "ci", "budget": {"usd": "5/month"}})
    kept["issued_key"] = issued.json["secret"]
    revoked = await admin(gateway, "keys", {"team": "a", "name": "old"})
    kept["revoked_key"] = revoked.json["secret"]
    await gateway.send(f"{gateway.admin_url}/admin/keys/{revoked.json['id']}", method="DELETE", key=ADMIN_KEY)
    await admin(gateway, "budgets/grants", {"team": "a", "usd": 7, "reason": "A launch"})
    await gateway.call(key=kept["issued_key"])
    kept["response"] = (await gateway.call("responses", headers=BUDGETED_SESSION)).json["id"]
    await gateway.call(prompt="A forbidden word")
    async with Provider().running(port=CACHED_PORT):
        for stream in (False, True):
            await gateway.call(model="cached", key=OTHER_KEY, stream=stream)
    provider.will(says("Hello.", thinks=True))
    kept["sealed_output"] = (await gateway.call("responses", model="translated")).json["output"]

    for dialect in wire.DIALECTS:
        remember = ("remember", {"fact": f"Likes {dialect}, naïvely."})
        provider.will(says("Adding.", ("add", SUM), ("add", {"a": "x"}), remember, thinks=True))
        provider.will(says("It is 3.", thinks=True))
        result = await turn(gateway, "1 + 2?", agent=dialect, session=dialect, user="ada")
        assert result["status"] == "completed"
    provider.will(calls(("add", SUM), ("refund", {"a": 20, "b": 22}), thinks=True))
    await turn(gateway, "A refund.", agent="messages", session="approval")
    kept["approval"] = (await pending(gateway))[0]["id"]
    provider.will(calls(("ask_user", {"question": "Which colour?"}), thinks=True))
    await turn(gateway, "Paint it.", agent="responses", session="question")
    return kept


def dump_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        lines = list(connection.iterdump())
        for pragma in ("application_id", "user_version"):
            value = connection.execute(f"PRAGMA {pragma}").fetchone()[0]
            lines.append(f"PRAGMA {pragma} = {value};")
    return "\n".join(lines) + "\n"


def dump_redis(client):
    """The commands that rebuild it, without times to live. Each character stands for one byte."""
    commands = []
    for key in sorted(client.keys()):
        match client.type(key):
            case b"string":
                commands.append([b"SET", key, client.get(key)])
            case b"hash":
                commands += [[b"HSET", key, *pair] for pair in client.hgetall(key).items()]
            case b"list":
                commands += [[b"RPUSH", key, item] for item in client.lrange(key, 0, -1)]
            case b"set":
                commands += [[b"SADD", key, member] for member in client.smembers(key)]
            case b"zset":
                for member, score in client.zrange(key, 0, -1, withscores=True):
                    commands.append([b"ZADD", key, repr(score).encode(), member])
            case kind:
                raise AssertionError(f"{key} is a {kind}")
    lines = [json.dumps([word.decode("latin-1") for word in command]) for command in commands]
    return "[\n" + ",\n".join(lines) + "\n]\n"


@pytest.mark.parametrize("name", ["sqlite.sql", "redis.json"])
async def test_record(start, provider, redis, tmp_path, name):
    path = FOLDER / name
    assert not path.exists(), "what a release stored is never written again"
    on_redis = path.stem == "redis"
    config = settings(tmp_path, provider, recording=True)
    gateway = await start(store=redis.url if on_redis else "sqlite:///written.db", **config)
    kept = await fill(gateway, provider)
    if on_redis:
        await until(lambda: redis.client.zcard("{scallion:cache}:expiries") == 2)
    await start.stop()
    FOLDER.mkdir(parents=True, exist_ok=True)
    path.write_text(dump_redis(redis.client) if on_redis else dump_sqlite(tmp_path / "written.db"))

    redis.do("FLUSHALL")
    gateway = await start(store=restore(path, tmp_path, redis), **settings(tmp_path, provider))
    answers = {
        "kept": kept,
        "read": await read_everything(gateway, kept),
        "went_on": await go_on(gateway, provider, kept),
    }
    path.with_suffix(".answers").write_text(json.dumps(answers, indent=1) + "\n")
    await start.stop()
