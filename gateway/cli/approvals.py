"""`scallion approvals` and `scallion audit`: clients of a running gateway's admin listener."""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

from gateway.cli.client import ADMIN_KEY_VARIABLE, Client, admin_client
from gateway.config import ConfigError

_URL_HELP = f"of the admin listener; the key is ${ADMIN_KEY_VARIABLE}, if set"
_OF_AN_ENTRY = (
    "by",
    "team",
    "key",
    "agent",
    "session",
    "guardrail",
    "rule",
    "point",
    "tool",
    "approval",
    "edited",
    "reason",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", default="list", choices=("list", "show", "approve", "deny"))
    parser.add_argument("id", nargs="?", help="the approval's")
    parser.add_argument("--arguments", metavar="JSON", help="approve these in place of the call's own")
    parser.add_argument(
        "--reason", metavar="TEXT", help="for the audit log; a denial's is also told to the agent"
    )
    _add_common(parser)


def add_audit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--action", metavar="NAME", help="only this one, such as guardrail.blocked")
    parser.add_argument(
        "--limit", type=int, default=50, metavar="N", help="the newest N; default: %(default)s"
    )
    _add_common(parser)


def _add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=_URL_HELP)
    parser.add_argument("--team", metavar="NAME", help="only this team")
    parser.add_argument("--json", action="store_true", help="print one JSON object to a line")


def run(arguments: argparse.Namespace) -> None:
    if (arguments.action == "list") != (arguments.id is None):
        raise ConfigError(
            "`list` takes no id" if arguments.id else f"`{arguments.action}` needs the approval's id"
        )
    if arguments.arguments is not None and arguments.action != "approve":
        raise ConfigError("--arguments is for `approve`")
    body = {
        "decision": arguments.action,
        "reason": arguments.reason,
        "arguments": _object(arguments.arguments),
    }
    admin = admin_client(arguments, own_key_first=True)
    asyncio.run(_list(admin, arguments) if arguments.action == "list" else _act(admin, arguments, body))


def run_audit(arguments: argparse.Namespace) -> None:
    if arguments.limit < 1:
        raise ConfigError("--limit: expected a number above 0")
    asyncio.run(_audit(admin_client(arguments, own_key_first=True), arguments))


async def _list(admin: Client, arguments: argparse.Namespace) -> None:
    listed = False
    async for approval in _pages(admin, "/admin/approvals", "approvals", team=arguments.team):
        _show(approval, arguments.json)
        listed = True
    if not listed and not arguments.json:
        print("Nothing waits for approval.")


async def _act(admin: Client, arguments: argparse.Namespace, body: dict[str, Any]) -> None:
    path, shows = (
        f"/admin/approvals/{quote(arguments.id, safe='', errors='replace')}",
        arguments.action == "show",
    )
    async with admin.request("GET" if shows else "POST", path, json=None if shows else body) as response:
        _show(await response.json(), arguments.json)


async def _audit(admin: Client, arguments: argparse.Namespace) -> None:
    left, query = arguments.limit, {"team": arguments.team, "action": arguments.action}
    async for entry in _pages(admin, "/admin/audit", "entries", limit=min(left, 1_000), **query):
        fields = (f"{name}={_plain(entry[name])}" for name in _OF_AN_ENTRY if name in entry)
        print(json.dumps(entry) if arguments.json else " ".join((entry["time"], entry["action"], *fields)))
        if not (left := left - 1):
            break


async def _pages(admin: Client, path: str, field: str, **query: Any) -> AsyncIterator[dict[str, Any]]:
    while True:
        async with admin.request(
            "GET", path, params={name: value for name, value in query.items() if value}
        ) as response:
            page = await response.json()
        for item in page[field]:
            yield item
        if not page["next"]:
            return
        query["after"] = page["next"]


def _show(approval: dict[str, Any], as_json: bool) -> None:
    """The arguments are shown whole: an approver must see all that would run."""
    if as_json:
        print(json.dumps(approval))
        return
    print(approval["id"], approval["status"])
    for name in (
        "team",
        "key",
        "agent",
        "session",
        "point",
        "tool",
        "arguments",
        "reason",
        "expires",
        "decision",
    ):
        if approval.get(name) or name == "arguments":
            print(f"  {name:10} {_plain(approval[name], spaces=True)}")


def _plain(value: Any, spaces: bool = False) -> str:
    """A model wrote some of it, and could otherwise command the terminal or hide a part."""
    if isinstance(value, str) and value.isprintable() and (spaces or " " not in value):
        return value
    text = json.dumps(value, ensure_ascii=False)
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)


def _object(text: str | None) -> Any:
    try:
        if text is None or isinstance(value := json.loads(text), dict):
            return text and value
    except (ValueError, RecursionError):
        pass
    raise ConfigError("""--arguments: expected a JSON object, such as '{"amount": 20}'""")
