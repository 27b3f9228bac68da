"""`scallion keys` and `scallion grant`: clients of a running gateway's admin listener."""

import argparse
import asyncio
import json
import sys
from typing import Any
from urllib.parse import quote

import yaml

from gateway.cli.client import ADMIN_KEY_VARIABLE, admin_client
from gateway.cli.tables import print_table
from gateway.config import ConfigError

_COLUMNS = ("id", "team", "name", "status", "expires", "created", "by")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", default="list", choices=("list", "issue", "create", "expire", "revoke")
    )
    parser.add_argument("id", nargs="?", help="of the key to expire or revoke")
    parser.add_argument("--name", help="of the key to issue")
    parser.add_argument("--expires", metavar="WHEN", help="such as 30d, 2030-01-31 or never")
    parser.add_argument("--limits", metavar="YAML", help="such as 'requests: 60/min'")
    parser.add_argument("--budget", metavar="YAML", help="such as 'usd: 50/month'")
    parser.add_argument("--models", nargs="+", metavar="NAME")
    _add_common(parser)


def add_grant_arguments(parser: argparse.ArgumentParser) -> None:
    amount = parser.add_mutually_exclusive_group(required=True)
    amount.add_argument("--usd", metavar="AMOUNT")
    amount.add_argument("--tokens", metavar="AMOUNT")
    parser.add_argument("--reason", required=True, metavar="TEXT", help="for the audit log")
    parser.add_argument("--key", metavar="NAME", help="top up this key's budget, and not its team's")
    parser.add_argument("--limit", metavar="LABEL", help="only this budget, such as team:search:usd/day")
    _add_common(parser)


def _add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=f"of the admin listener; the key is ${ADMIN_KEY_VARIABLE}, if set")
    parser.add_argument("--team", metavar="NAME")
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")


def run(arguments: argparse.Namespace) -> None:
    action = "issue" if arguments.action == "create" else arguments.action
    needed = {"list": (), "issue": ("team", "name"), "expire": ("id", "expires"), "revoke": ("id",)}[action]
    allowed = {"list": ("team",), "issue": ("expires", "limits", "budget", "models")}.get(action, ())
    for name in ("id", "team", "name", "expires", "limits", "budget", "models"):
        if (given := getattr(arguments, name) is not None) != (name in needed) and name not in allowed:
            shown = "a key's id" if name == "id" else f"--{name}"
            raise ConfigError(f"`{arguments.action}` {'does not take' if given else 'needs'} {shown}")
    expires = {"expires": None if arguments.expires == "never" else arguments.expires}
    path = f"/admin/keys/{quote(arguments.id or '', safe='')}"
    if action == "list":
        answer = _ask(
            arguments, "GET", "/admin/keys", params={"team": arguments.team} if arguments.team else {}
        )
    elif action == "issue":
        terms = {name: _yaml(getattr(arguments, name), name) for name in ("limits", "budget")}
        body = {
            "team": arguments.team,
            "name": arguments.name,
            "models": arguments.models,
            **terms,
            **expires,
        }
        answer = _ask(arguments, "POST", "/admin/keys", json=body)
    else:
        answer = (
            _ask(arguments, "PATCH", path, json=expires)
            if action == "expire"
            else _ask(arguments, "DELETE", path)
        )
    if arguments.json:
        print(json.dumps(answer))
    elif action == "issue":
        print(f"Issued {answer['id']}. Its secret is shown this once:", file=sys.stderr)
        print(answer["secret"])
    elif action == "revoke":
        print(f"Revoked {answer['id']}.")
    else:
        print_table(
            _COLUMNS, [[key[name] or "-" for name in _COLUMNS] for key in answer.get("keys", [answer])]
        )


def run_grant(arguments: argparse.Namespace) -> None:
    body = {name: getattr(arguments, name) for name in ("team", "key", "usd", "tokens", "limit", "reason")}
    answer = _ask(arguments, "POST", "/admin/budgets/grants", json=body)
    if arguments.json:
        print(json.dumps(answer))
    else:
        columns = ("limit", "amount", "remaining", "resets")
        print_table(columns, [[each[name] for name in columns] for each in answer["budgets"]])


def _ask(arguments: argparse.Namespace, method: str, path: str, **options: Any) -> Any:
    async def ask() -> Any:
        async with admin.request(method, path, **options) as response:
            return await response.json()

    admin = admin_client(arguments, own_key_first=True)
    return asyncio.run(ask())


def _yaml(text: str | None, name: str) -> Any:
    try:
        return None if text is None else yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        raise ConfigError(f"--{name}: expected YAML or JSON, as in a config") from None
