"""All the tools of a config, by name."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from gateway.config import Loaded, imports, schema
from gateway.tools.http import HttpTools
from gateway.tools.schemas import checker_of
from middleware.agents import Agent, tool
from middleware.agents.delegation import agent_tool
from middleware.patterns import matches_any
from middleware.tools import Tool, is_tool_name

if TYPE_CHECKING:
    from gateway.tools.mcp_server import McpServer

NEEDS_THE_EXTRA = "MCP needs an extra: in a clone of Scallion, `pip install '.[mcp]'`"
_FIRST_LISTING_SECONDS = 10
"""How long a start waits for MCP servers. One that takes longer joins in when it is ready."""

log = logging.getLogger("scallion.tools")


class _Link:
    """To an MCP server. It outlasts a reload that leaves the server's entry as it was."""

    server: "McpServer"
    task: asyncio.Task[None]

    def __init__(self, section: schema.Tool) -> None:
        self.section = section
        self.users = self.version = 0

    def changed(self) -> None:
        self.version += 1

    def open(self) -> None:
        self.users += 1
        if self.users == 1:
            self.task = asyncio.create_task(self.server.keep_connected())

    async def close(self) -> None:
        self.users -= 1
        if not self.users:
            self.task.cancel()
            await asyncio.gather(self.task, return_exceptions=True)


class Toolbox:
    def __init__(
        self,
        loaded: Loaded,
        agents: Mapping[str, Agent],
        scrub: Callable[[str], str],
        before: "Toolbox | None",
    ) -> None:
        """`agents` may be filled later."""
        self._loaded, self._agents, self._scrub = loaded, agents, scrub
        self._http = HttpTools(scrub)
        self.fixed: dict[str, Tool] = {}
        self._links: dict[str, _Link] = {}
        for name, section in loaded.config.tools.items():
            with loaded.errors.caught(("tools", name)):
                if section.mcp is None:
                    self.fixed[name] = self._tool(name, section)
                elif before and (link := before._links.get(name)) and link.section == section:
                    self._links[name] = link
                else:
                    self._links[name] = self._link(name, section)
        self.servers = {name: link.server for name, link in self._links.items()}

    @property
    def version(self) -> int:
        return sum([link.version for link in self._links.values()])

    async def __aenter__(self) -> Self:
        for link in self._links.values():
            link.open()
        try:
            async with asyncio.timeout(_FIRST_LISTING_SECONDS):
                for server in self.servers.values():
                    await server.tried.wait()
        except TimeoutError:
            pass
        except BaseException:
            await self.__aexit__()
            raise
        for name in (name for name, server in self.servers.items() if not server.tried.is_set()):
            log.warning("the MCP server `%s` has not answered yet; agents lack its tools until it does", name)
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(link.close() for link in self._links.values()))
        await self._http.close()

    def find(self, name: str) -> Tool | None:
        sources = (self.fixed, *(server.tools for server in self.servers.values()))
        return next((tools[name] for tools in sources if name in tools), None)

    def matching(self, patterns: Sequence[str]) -> "Selection":
        """An agent's name, spelled out, is a tool too."""
        config = self._loaded.config
        named = [name for name in patterns if name in config.agents and name not in config.tools]
        agents = {name: self._tool(name, schema.Tool(agent=name)) for name in named if is_tool_name(name)}
        whole_servers = [f"{name}__*" for name in patterns if name in self.servers]
        return Selection(self, [*patterns, *whole_servers], agents)

    def _tool(self, name: str, section: schema.Tool) -> Tool:
        options = _options(section, name)
        if (agent := section.agent) is not None:
            description = section.description or self._loaded.config.agents[agent].description
            return agent_tool(name, description, lambda: self._agents[agent], **options)
        if section.python is not None:
            function = imports.resolve_function(section.python, self._loaded.folder)
            return tool(function, name=name, description=section.description, **options)
        assert section.http is not None
        parameters = section.parameters or {}
        check, run = checker_of(parameters), self._http.runner(section.http.geturl(), section.headers)
        shown = {"type": "object", "properties": {}} | parameters
        return Tool(name, section.description or "", shown, run, check, **options)

    def _link(self, name: str, section: schema.Tool) -> _Link:
        try:
            from gateway.tools.mcp_server import McpServer
        except ImportError:
            raise ValueError(NEEDS_THE_EXTRA) from None
        link, options = _Link(section), partial(_options, section)
        link.server = McpServer(name, section, self._loaded.folder, options, self._scrub, link.changed)
        return link


class Selection:
    def __init__(self, toolbox: Toolbox, patterns: Sequence[str], agents: dict[str, Tool]) -> None:
        self._toolbox, self._patterns, self._agents = toolbox, patterns, agents
        self._tools: dict[str, Tool] = {}
        self._version = -1

    def tools(self) -> Mapping[str, Tool]:
        toolbox = self._toolbox
        for server in toolbox.servers.values():
            server.hurry()
        if self._version != toolbox.version:
            sources = (*(server.tools for server in toolbox.servers.values()), toolbox.fixed)
            found = {
                name: each
                for tools in sources
                for name, each in tools.items()
                if matches_any(self._patterns, name)
            }
            self._tools, self._version = dict(sorted((found | self._agents).items())), toolbox.version
        return self._tools


def _options(section: schema.Tool, name: str) -> dict[str, Any]:
    """`name` is an MCP server's own for the tool."""
    bounds = {
        "timeout": section.timeout,
        "concurrency": section.concurrency,
        "max_output": section.max_output,
    }
    flags = {
        "idempotent": matches_any(section.idempotent, name),
        "cacheable": matches_any(section.cacheable, name),
    }
    return {option: value for option, value in bounds.items() if value is not None} | flags
