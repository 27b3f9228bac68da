"""The supervisor's admin listener. It answers for all the workers, and passes /admin/* on to one."""

import asyncio
from collections.abc import Collection

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from gateway.dialects import CHAT
from gateway.http.body import read_body
from gateway.http.client_sink import ClientSink
from gateway.routes.admin.ledger import MAX_IMPORT
from gateway.runtime.workers.child import Child
from gateway.runtime.workers.totals import Totals, own_metrics
from gateway.telemetry import scrape
from gateway.transport.headers import FRAMING, drop
from middleware import Refusal, Reply

_NOT_PASSED_ON = (*FRAMING, "content-encoding", "expect", "host")


class AdminProxy:
    def __init__(self, children: Collection[Child], http: aiohttp.ClientSession) -> None:
        self.draining = False
        self.restarts = 0
        self.totals = Totals()
        self._children = children
        self._http = http
        self._scraping = asyncio.Lock()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        sink = ClientSink(request, CHAT)
        try:
            match request.path if request.method in ("GET", "HEAD") else None:
                case "/healthz":
                    sink.send_json({"status": "ok"})
                case "/readyz":
                    status = await self._readiness()
                    sink.send_json({"status": status}, 200 if status == "ready" else 503)
                case "/metrics":
                    await self.take_snapshots()
                    own = own_metrics(sum(not child.missed for child in self._serving()), self.restarts)
                    self.totals.update([*(child.snapshot for child in self._children), own])
                    sink.send(scrape.as_text(self.totals))
                case _:
                    await self._pass_on(request, sink)
        except Refusal as refusal:
            sink.fail(refusal)
        except BaseException:
            sink.abort()
            raise
        finally:
            response = sink.close()
        return response

    async def take_snapshots(self) -> None:
        async with self._scraping:  # or an older snapshot could land on a newer one
            await asyncio.gather(*(child.take_snapshot() for child in self._serving()))

    def _serving(self) -> list[Child]:
        return [child for child in self._children if child.serving]

    async def _readiness(self) -> str:
        if self.draining:
            return "draining"
        if not (serving := self._serving()):
            return "no_workers"
        probes = [asyncio.create_task(child.is_ready()) for child in serving]
        try:
            for answer in asyncio.as_completed(probes):
                if await answer:
                    return "ready"
        finally:
            for probe in probes:
                probe.cancel()
        return "store_unavailable"

    async def _pass_on(self, request: web.BaseRequest, sink: ClientSink) -> None:
        body = await read_body(request, MAX_IMPORT, "the admin listener's limit")
        drop(headers := request.headers.copy(), _NOT_PASSED_ON)
        for child in sorted(self._serving(), key=lambda each: each.missed):
            url = child.url + request.rel_url.raw_path_qs
            try:
                async with self._http.request(request.method, url, headers=headers, data=body) as response:
                    await _relay(response, sink)
                    return
            except aiohttp.ClientConnectorError:
                continue  # it has just died, and was sent nothing
            except aiohttp.ClientError:
                if sink.started:
                    sink.abort()
                    return
                break
        raise Refusal("No worker could answer just now.", code="overloaded", retry_after=1)


async def _relay(response: aiohttp.ClientResponse, sink: ClientSink) -> None:
    reply = Reply(status=response.status, headers=CIMultiDict(response.headers))
    if response.content_length is not None:
        reply.body = await response.read()
        sink.send(reply)
        return
    sink.start(reply)
    async for part in response.content.iter_any():
        sink.write(part)
        await sink.drain()
