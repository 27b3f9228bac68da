"""The supervisor's admin listener. It answers the probes and scrapes for all the workers together.

Every other request is passed on to one worker, which checks its key. A request is sent to a second worker
only if the first can't have received it.
"""

import asyncio
from collections.abc import Collection
from typing import Any

import aiohttp
from multidict import CIMultiDict

from gateway.http.body import read_body
from gateway.http.client_sink import ClientSink, json_reply
from gateway.http.respond import respond
from gateway.http.router import Role, Route, Router
from gateway.http.types import HttpRequest, HttpResponse
from gateway.routes.admin.ledger import MAX_IMPORT
from gateway.runtime.workers.totals import Totals, own_metrics
from gateway.runtime.workers.worker_process import WorkerProcess
from gateway.telemetry import scrape
from gateway.transport.headers import FRAMING, drop
from middleware import Refusal, Reply

_NOT_PASSED_ON = (*FRAMING, "content-encoding", "expect", "host")


class AdminProxy:
    """`workers` is the supervisor's own list of workers, which changes as they are replaced."""

    def __init__(self, workers: Collection[WorkerProcess], http: aiohttp.ClientSession) -> None:
        self._draining = False
        self._restarts = 0
        self._totals = Totals()
        self._workers = workers
        self._http = http
        self._scraping = asyncio.Lock()
        routes = [
            Route("GET", "/healthz", self._show_liveness, Role.PUBLIC),
            Route("GET", "/readyz", self._show_readiness, Role.PUBLIC),
            Route("GET", "/metrics", self._show_metrics, Role.PUBLIC),
        ]
        self._router: Router[HttpRequest] = Router(routes, head_as_get=True)

    async def handle(self, request: HttpRequest) -> HttpResponse:
        return await respond(request, self._serve)

    def start_draining(self) -> None:
        self._draining = True

    def note_exit(self, worker: WorkerProcess) -> None:
        """Counts a restart, and keeps what the worker's counters had reached."""
        self._totals.retire(worker.snapshot)
        self._restarts += 1

    async def take_snapshots(self) -> None:
        async with self._scraping:  # or an older snapshot could land on a newer one
            await asyncio.gather(*(worker.take_snapshot() for worker in self._serving()))

    async def _serve(self, request: HttpRequest, sink: ClientSink) -> Any:
        match = self._router.match(request.path)
        if match is None:
            await self._pass_on(request, sink)
            return None
        route = match.routes.get(request.method)
        if route is None:
            raise match.wrong_method()
        return await route.handler(request)

    async def _show_liveness(self, request: HttpRequest) -> dict[str, Any]:
        return {"status": "ok"}

    async def _show_readiness(self, request: HttpRequest) -> Reply:
        status = await self._readiness()
        return json_reply({"status": status}, 200 if status == "ready" else 503)

    async def _show_metrics(self, request: HttpRequest) -> Reply:
        await self.take_snapshots()
        answering = [worker for worker in self._serving() if not worker.missed_scrapes]
        snapshots = [worker.snapshot for worker in self._workers]
        self._totals.update([*snapshots, own_metrics(len(answering), self._restarts)])
        return scrape.as_text(self._totals)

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
            url = worker.url + request.rel_url.raw_path_qs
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
