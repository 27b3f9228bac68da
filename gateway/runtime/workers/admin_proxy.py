"""The supervisor's admin listener. It answers the probes and scrapes for all the workers together.

Every other request is passed on to one worker, which checks its key. A request is sent to a second worker
only if the first can't have received it.
"""

import asyncio
from collections.abc import Collection
from typing import Any, NamedTuple

import aiohttp
from multidict import CIMultiDict

from gateway.http.body import read_body
from gateway.http.client_sink import ClientSink, json_reply
from gateway.http.respond import respond
from gateway.http.router import Role, Route, Router
from gateway.http.types import HttpRequest, HttpResponse
from gateway.routes.admin.large_answers import send_in_parts
from gateway.routes.admin.ledger import MAX_IMPORT
from gateway.runtime.workers.totals import Totals, own_metrics
from gateway.runtime.workers.worker_process import WorkerProcess
from gateway.telemetry import scrape
from gateway.telemetry.pacing import Pacer, SharedRefresh
from gateway.transport.headers import FRAMING, drop
from middleware import Refusal, Reply

_NOT_PASSED_ON = (*FRAMING, "content-encoding", "expect", "host")


class _Exchange(NamedTuple):
    request: HttpRequest
    sink: ClientSink


class AdminProxy:
    """`workers` is the supervisor's own list of workers, which changes as they are replaced."""

    def __init__(self, workers: Collection[WorkerProcess], http: aiohttp.ClientSession) -> None:
        self._draining = False
        self._restarts = 0
        self._pacer = Pacer()
        self._totals = Totals(self._pacer)
        self._workers = workers
        self._http = http
        # One at a time, or an older snapshot could land on a newer one.
        self.take_snapshots = SharedRefresh(self._take_snapshots)
        self._update_totals = SharedRefresh(self._add_up)
        routes = [
            Route("GET", "/healthz", self._show_liveness, Role.PUBLIC),
            Route("GET", "/readyz", self._show_readiness, Role.PUBLIC),
            Route("GET", "/metrics", self._show_metrics, Role.PUBLIC),
        ]
        self._router: Router[_Exchange] = Router(routes, head_as_get=True)

    async def handle(self, request: HttpRequest) -> HttpResponse:
        return await respond(request, self._serve)

    def start_draining(self) -> None:
        self._draining = True

    def note_exit(self, worker: WorkerProcess) -> None:
        """Counts a restart, and keeps what the worker's counters had reached."""
        self._totals.retire(worker.snapshot)
        self._restarts += 1

    async def _take_snapshots(self) -> None:
        await asyncio.gather(*(worker.take_snapshot() for worker in self._serving()))

    async def _add_up(self) -> None:
        await self.take_snapshots()
        answering = [worker for worker in self._serving() if not worker.missed_scrapes]
        snapshots = [worker.snapshot for worker in self._workers]
        await self._totals.update([*snapshots, own_metrics(len(answering), self._restarts)])

    async def _serve(self, request: HttpRequest, sink: ClientSink) -> Any:
        match = self._router.match(request.path)
        if match is None:
            await self._pass_on(request, sink)
            return None
        route = match.routes.get(request.method)
        if route is None:
            raise match.wrong_method()
        return await route.handler(_Exchange(request, sink))

    async def _show_liveness(self, exchange: _Exchange) -> dict[str, Any]:
        return {"status": "ok"}

    async def _show_readiness(self, exchange: _Exchange) -> Reply:
        status = await self._readiness()
        return json_reply({"status": status}, 200 if status == "ready" else 503)

    async def _show_metrics(self, exchange: _Exchange) -> None:
        await self._update_totals()
        text = scrape.as_text(self._totals.families(), self._pacer)
        await send_in_parts(exchange.request, exchange.sink, scrape.TEXT_TYPE, text)

    def _serving(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.serving]

    async def _readiness(self) -> str:
        """One worker that is ready is enough."""
        if self._draining:
            return "draining"
        probes = [asyncio.create_task(worker.is_ready()) for worker in self._serving()]
        if not probes:
            return "no_workers"
        try:
            for answer in asyncio.as_completed(probes):
                if await answer:
                    return "ready"
        finally:
            for probe in probes:
                probe.cancel()
        return "store_unavailable"

    async def _pass_on(self, request: HttpRequest, sink: ClientSink) -> None:
        body = await read_body(request, MAX_IMPORT, "the admin listener's limit")
        headers = request.headers.copy()
        drop(headers, _NOT_PASSED_ON)
        for worker in sorted(self._serving(), key=lambda worker: worker.missed_scrapes):
            url = worker.url + request.message.url.raw_path_qs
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
