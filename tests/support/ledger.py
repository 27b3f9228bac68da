"""Reads and fills a gateway's ledger."""

import sqlite3
from contextlib import closing

from tests.support.gateway import ADMIN_KEY

SESSION = {"x-gateway-session": "s"}


BUDGETS = {"budget": [{"tokens": "1k/month"}, {"tokens": "1k/day", "per": "session"}]}


async def imported(gateway, body):
    return await gateway.send(f"{gateway.admin_url}/admin/ledger", body, key=ADMIN_KEY)


async def spent(gateway):
    return [each["spent"] for each in (await gateway.send("/v1/usage", headers=SESSION)).json["limits"]]


def rows(tmp_path, query):
    with closing(sqlite3.connect(tmp_path / "scallion.db")) as connection, connection:
        return connection.execute(query).fetchall()
