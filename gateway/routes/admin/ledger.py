"""Exports the ledger, and imports one. An import is read whole before any of it is stored."""

from typing import Any

from multidict import CIMultiDict

from gateway.http.body import read_body
from gateway.http.router import Role, Route
from gateway.routes.admin.incoming import AdminRequest
from middleware.errors import invalid
from middleware.reply import Reply
from middleware.store import transfer

MAX_IMPORT = 4 * 2**20
"""For one request. `scallion usage --import` sends a larger file in parts."""


async def export_ledger(request: AdminRequest) -> None:
    """Streams JSON lines. The last one counts the records, so that a file that is cut short shows."""
    store = request.services.store
    sink = request.sink
    team = request.query.get("team")
    header = transfer.Header(transfer.VERSION, await store.ledger_id())
    sink.start(Reply(headers=CIMultiDict({"content-type": "application/jsonl"})))
    sink.write(transfer.encode_lines([header]))
    count = 0
    async for records in store.export(team):
        count += len(records)
        sink.write(transfer.encode_lines(records))
        await sink.drain()
    sink.write(transfer.encode_lines([transfer.End(count)]))


async def import_ledger(request: AdminRequest) -> dict[str, Any]:
    body = await read_body(request.http, MAX_IMPORT, "`scallion usage --import` takes any size")
    try:
        header, unread = transfer.read(body.splitlines())
        records = list(unread)
    except ValueError as error:
        raise invalid(f"Nothing was imported: {error}.") from None
    await request.services.store.take_in(header.ledger, records)
    audit = request.services.audit
    audit.record("ledger.imported", by=request.by, reason=f"{len(records):,} records")
    await audit.flush()
    return {"records": len(records)}


ROUTES = [
    Route("GET", "/admin/ledger", export_ledger, Role.ADMIN, streams=True),
    Route("POST", "/admin/ledger", import_ledger, Role.ADMIN),
]
