"""What each release stored opens whole. The files were written by the first release of each format."""

import base64
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.store.test_transfer import BUDGETS, SESSION, imported, spent

FORMATS = Path(__file__).parent / "formats"


@pytest.mark.parametrize("name", ["sqlite_2.sql", "redis_1.json", "export_1.jsonl"])
async def test_a_ledger_with_its_own_and_imported_spend(start, tmp_path, redis, name):
    text, export = (FORMATS / name).read_text(), (FORMATS / "export_1.jsonl").read_bytes()
    if name.startswith("sqlite"):
        with closing(sqlite3.connect(tmp_path / "scallion.db")) as connection:
            connection.executescript(text)
    for command in json.loads(text) if name.startswith("redis") else ():
        redis.do(*map(base64.b64decode, command))
    gateway = await start(team=BUDGETS, **({"store": redis.url} if name.startswith("redis") else {}))
    if not name.startswith("export"):
        assert await spent(gateway) == [60, 60]
    await imported(gateway, export)
    calls = 1 if name.startswith("export") else 2
    assert ((await gateway.usage())["usd"], await spent(gateway)) == (calls * 0.00022, [calls * 30] * 2)
    assert (await gateway.call("responses", previous_response_id="resp_1", headers=SESSION)).status == 200
    await start.stop()
