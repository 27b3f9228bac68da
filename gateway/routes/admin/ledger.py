"""Exports the ledger, and imports one."""

from aiohttp import web
from multidict import CIMultiDict

from gateway.http.body import read_body
from gateway.http.client_sink import ClientSink
from middleware import Reply
from middleware.errors import invalid
from middleware.store import transfer
from middleware.store.base import Store

MAX_IMPORT = 4 * 2**20
"""For one request. `scallion usage --import` sends a larger file in parts."""


async def export(store: Store, team: str | None, sink: ClientSink) -> None:
    header, count = transfer.Header(transfer.VERSION, await store.ledger_id()), 0
    sink.start(Reply(headers=CIMultiDict({"content-type": "application/jsonl"})))
    sink.write(transfer.encode_lines([header]))
    async for page in store.export():
        records = [record for record in page if team is None or transfer.belongs_to(record, team)]
        count += len(records)
        sink.write(transfer.encode_lines(records))
        await sink.drain()
    sink.write(transfer.encode_lines([transfer.End(count)]))


async def take_in(store: Store, request: web.BaseRequest) -> int:
    body = await read_body(request, MAX_IMPORT, "`scallion usage --import` takes any size")
    try:
        header, unread = transfer.read(body.splitlines())
        records = list(unread)
    except ValueError as error:
        raise invalid(f"Nothing was imported: {error}.") from None
    await store.take_in(header.ledger, records)
    return len(records)
