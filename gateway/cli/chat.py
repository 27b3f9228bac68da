"""`scallion chat`: talks to an agent of a running gateway."""

import argparse
import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec

from gateway.cli.client import Client, CommandError, url_of
from gateway.config import ConfigError, load
from gateway.dialects import sse
from middleware.patterns import matches_any

KEY_VARIABLE = "SCALLION_KEY"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SHOWN_OF_A_TOOL = 200
_APPROVAL_WAIT = "30s"
"""Less than the client waits for a silent gateway."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", nargs="?", help="default: the only one that the key may use")
    parser.add_argument("--url", help=f"of the gateway; the key is then ${KEY_VARIABLE}, if set")
    parser.add_argument("--team", metavar="NAME", help="whose key to take from the config")
    parser.add_argument("--session", metavar="ID", help="go on with this session")
    parser.add_argument("--user", metavar="NAME", help="the end user, whom an agent's memory is of")


def run(arguments: argparse.Namespace) -> None:
    client = Client(*_address_and_key(arguments), KEY_VARIABLE)
    chat = _Chat(
        client, arguments.agent or asyncio.run(_only_agent(client)), arguments.session, arguments.user
    )
    _note(f"Talking to {chat.agent}. Ctrl-C ends a turn, and Ctrl-D leaves.")
    try:
        while True:
            if not (text := _read("> ")).strip():
                continue
            try:
                chat.take_turn(text)
            except KeyboardInterrupt:
                _note("\n[cancelled]")
    except EOFError:
        if chat.session:
            _note(f"\nTo go on later: --session {chat.session}")


class _Chat:
    def __init__(self, client: Client, agent: str, session: str | None, user: str | None) -> None:
        self._client, self.agent, self.session, self._user = client, agent, session, user

    def take_turn(self, text: str) -> None:
        asked: dict[str, Any] = {"input": text, "session": self.session, "user": self._user}
        result = asyncio.run(self._show(f"/v1/agents/{quote(self.agent, safe='')}/turns", asked))
        announced = set()
        while pending := result["pending"]:
            for each in (
                each for each in pending if each["kind"] == "approval" and each["id"] not in announced
            ):
                _note(f"[waiting for an approver: scallion approvals approve {each['id']}]")
                announced.add(each["id"])
            answers = {each["id"]: _ask(each["arguments"]) for each in pending if each["kind"] == "question"}
            asked = {"answers": answers} if answers else {"wait": _APPROVAL_WAIT}
            result = asyncio.run(self._show(f"/v1/sessions/{self.session}/resume", asked))
        if result["status"] != "completed":
            _note(f"[{result['status']}: {result.get('error', {}).get('message') or result['stop_reason']}]")

    async def _show(self, path: str, asked: dict[str, Any]) -> Any:
        spoke = mid_line = False
        async with self._client.request("POST", path, json=asked | {"stream": True}) as response:
            async for event in _events(response):
                self.session = event.get("session") or self.session
                if event["type"] == "text":
                    print(_CONTROLS.sub("", event["text"]), end="", flush=True)
                    spoke = mid_line = True
                elif mid_line:
                    print(flush=True)
                    mid_line = False
                if event["type"] == "tool_call":
                    arguments = msgspec.json.encode(event["arguments"]).decode()
                    _note(f"[{event['tool']} {arguments[:_SHOWN_OF_A_TOOL]}]")
                elif event["type"] == "tool_result" and event["is_error"]:
                    _note(f"[{event['tool']} failed: {event['content'][:_SHOWN_OF_A_TOOL]}]")
                elif event["type"] == "result":
                    if event["output"] and not spoke and event["status"] == "completed":
                        print(_CONTROLS.sub("", event["output"]), flush=True)
                    return event
        raise CommandError("the gateway broke off its answer")


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[Any]:
    framer = sse.Framer()
    async for part in response.content.iter_any():
        for event in framer.feed(part):
            if data := sse.parse(event)[1]:
                yield msgspec.json.decode(data)


async def _only_agent(client: Client) -> str:
    async with client.request("GET", "/v1/agents") as response:
        names: list[str] = [agent["name"] for agent in (await response.json())["agents"]]
    if len(names) != 1:
        raise ConfigError(
            f"name an agent: {', '.join(names)}" if names else "this key's team has no `agents`"
        )
    return names[0]


def _ask(arguments: dict[str, Any]) -> str:
    options = f" ({' / '.join(arguments['options'])})" if arguments.get("options") else ""
    print(_CONTROLS.sub("", f"{arguments['question']}{options}"), flush=True)
    return _read("? ")


def _read(prompt: str) -> str:
    return input(prompt if sys.stdin.isatty() else "")


def _note(text: str) -> None:
    """A model's text could otherwise command the terminal."""
    print(_CONTROLS.sub("", text), file=sys.stderr, flush=True)


def _address_and_key(arguments: argparse.Namespace) -> tuple[str, str]:
    url, key = arguments.url, os.environ.get(KEY_VARIABLE, "") if arguments.url else ""
    if not key and (not url or arguments.config.exists()):
        config = load(arguments.config).config
        secrets = (
            secret
            for name, team in config.teams.items()
            if arguments.team in (None, name) and team.agents
            if arguments.agent is None or matches_any(team.agents, arguments.agent)
            for each in team.keys.values()
            for secret in each.secret
        )
        key, url = next(secrets, os.environ.get(KEY_VARIABLE, "")), url or url_of(config.listen)
    if not key:
        raise ConfigError(
            f"no key of a team that has this agent: set {KEY_VARIABLE}, or give a --config with one"
        )
    return url, key
