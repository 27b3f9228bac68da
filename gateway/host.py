"""Agents in your own program, without the server."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Self

import msgspec

from gateway.config import ConfigError, load
from gateway.config.load import loads
from gateway.http.client_sink import new_request_id
from gateway.runtime.gateway import Gateway
from middleware import Identity, Sink
from middleware.agents import Agent, TurnResult
from middleware.agents.runner import RunRequest
from middleware.events import Event

__all__ = ["ConfigError", "Host"]

log = logging.getLogger("scallion.agents")


class Host:
    """Use it as `async with Host(config) as host`. It listens on no port.

    `config` is a file's path, or a mapping. A mapping needs no `teams`, and keeps nothing unless it names
    a `store`. A bad one raises `ConfigError`.
    """

    def __init__(self, config: str | PathLike[str] | Mapping[str, Any]) -> None:
        if isinstance(config, Mapping):
            data = msgspec.json.encode({"teams": {"default": {}}, **config}, enc_hook=os.fspath)
            self._gateway = Gateway(loads(data, Path("config"), os.environ), keep_spend="store" in config)
        else:
            self._gateway = Gateway(load(Path(config)))
        self._agents = dict(self._gateway.current.agents)
        self._opened: AsyncExitStack | None = None

    async def __aenter__(self) -> Self:
        opened = AsyncExitStack()
        await opened.enter_async_context(self._gateway.opened())
        self._opened = opened
        return self

    async def __aexit__(self, *_: object) -> None:
        if (opened := self._opened) is not None:
            self._opened = None
            await opened.aclose()

    async def run(
        self,
        agent: str | Agent,
        input: str,
        *,
        team: str = "",
        session: str = "",
        user: str = "",
        on_event: Callable[[Event], object] | None = None,
    ) -> TurnResult:
        """One turn of an agent of the config's, or of your own. `team` defaults to the config's only one."""
        if isinstance(agent, Agent):
            self._agents[agent.name] = agent
        elif agent not in self._agents:
            raise ValueError(f"there is no agent `{agent}`")
        chosen = agent if isinstance(agent, Agent) else self._agents[agent]
        return await self._gateway.current.runner.run(
            chosen, input, self._caller(team, on_event), session, user
        )

    async def resume(
        self,
        session: str,
        answers: Mapping[str, str] | str = "",
        *,
        agent: Agent | None = None,
        team: str = "",
        on_event: Callable[[Event], object] | None = None,
    ) -> TurnResult:
        """`agent` is for one of your own that this host has not run yet."""
        agents = self._agents | ({agent.name: agent} if agent else {})
        return await self._gateway.current.runner.resume(
            agents, session, self._caller(team, on_event), answers
        )

    def _caller(self, team: str, on_event: Callable[[Event], object] | None) -> RunRequest:
        teams = list(self._gateway.config.teams)
        if self._opened is None:
            raise RuntimeError("use a Host in `async with`")
        if team not in teams and (team or len(teams) > 1):
            raise ValueError(f"`team` is one of: {', '.join(teams)}")
        return RunRequest(
            Identity(team=team or teams[0]), new_request_id(), _Calling(on_event) if on_event else None
        )


class _Calling(Sink):
    def __init__(self, on_event: Callable[[Event], object]) -> None:
        self._on_event = on_event

    def write(self, event: Event) -> None:
        self._started = True
        try:
            self._on_event(event)
        except Exception:
            log.exception("an event handler failed")
