"""`scallion keys`: lists, issues, dates and revokes the keys of a running gateway.

A new key's secret is all that `issue` prints to stdout, so that a script can capture it.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import yaml

from gateway.cli.admin import ADMIN_URL, call_admin
from gateway.cli.command import CONFIG, Argument, Command
from gateway.cli.output import print_table
from gateway.config import ConfigError

_COLUMNS = ("id", "team", "name", "status", "expires", "created", "by")
_ACTION_ARGUMENTS = ("id", "team", "name", "expires", "limits", "budget", "models")
"""The arguments that only some of the actions take."""


@dataclass(frozen=True, kw_only=True)
class _Action:
    """One action of `scallion keys`: the arguments that it takes, its request, and how its answer prints."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    send: Callable[[argparse.Namespace], Any]
    show: Callable[[Any], None]


def _keys(arguments: argparse.Namespace) -> None:
    action = _ACTIONS[arguments.action]
    _check_arguments(arguments, action)
    answer = action.send(arguments)
    if arguments.json:
        print(json.dumps(answer))
    else:
        action.show(answer)


def _check_arguments(arguments: argparse.Namespace, action: _Action) -> None:
    for name in _ACTION_ARGUMENTS:
        label = "a key's id" if name == "id" else f"--{name}"
        given = getattr(arguments, name) is not None
        if not given and name in action.required:
            raise ConfigError(f"`{arguments.action}` needs {label}")
        if given and name not in action.required + action.optional:
            raise ConfigError(f"`{arguments.action}` does not take {label}")


def _list(arguments: argparse.Namespace) -> Any:
    query = {"team": arguments.team} if arguments.team else {}
    return call_admin(arguments, "GET", "/admin/keys", params=query)


def _issue(arguments: argparse.Namespace) -> Any:
    body = {
        "team": arguments.team,
        "name": arguments.name,
        "models": arguments.models,
        "limits": _parse_yaml(arguments.limits, flag="--limits"),
        "budget": _parse_yaml(arguments.budget, flag="--budget"),
        "expires": _expiry(arguments),
    }
    return call_admin(arguments, "POST", "/admin/keys", json=body)


def _expire(arguments: argparse.Namespace) -> Any:
    return call_admin(arguments, "PATCH", _key_path(arguments.id), json={"expires": _expiry(arguments)})


def _revoke(arguments: argparse.Namespace) -> Any:
    return call_admin(arguments, "DELETE", _key_path(arguments.id))


def _key_path(key_id: str) -> str:
    return f"/admin/keys/{quote(key_id, safe='')}"


def _expiry(arguments: argparse.Namespace) -> str | None:
    return None if arguments.expires == "never" else arguments.expires


def _parse_yaml(text: str | None, *, flag: str) -> Any:
    """Every scalar stays a string, for the gateway to parse as it does a config's."""
    if text is None:
        return None
    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        raise ConfigError(f"{flag}: expected YAML or JSON, as in a config") from None


def _show_list(answer: dict[str, Any]) -> None:
    print_table(_COLUMNS, [_row(key) for key in answer["keys"]])


def _show_key(key: dict[str, Any]) -> None:
    print_table(_COLUMNS, [_row(key)])


def _show_issued(key: dict[str, Any]) -> None:
    print(f"Issued {key['id']}. Its secret is shown this once:", file=sys.stderr)
    print(key["secret"])


def _show_revoked(key: dict[str, Any]) -> None:
    print(f"Revoked {key['id']}.")


def _row(key: dict[str, Any]) -> list[Any]:
    return [key[column] or "-" for column in _COLUMNS]


_ISSUE = _Action(
    required=("team", "name"),
    optional=("expires", "limits", "budget", "models"),
    send=_issue,
    show=_show_issued,
)
_ACTIONS = {
    "list": _Action(optional=("team",), send=_list, show=_show_list),
    "issue": _ISSUE,
    "create": _ISSUE,
    "expire": _Action(required=("id", "expires"), send=_expire, show=_show_key),
    "revoke": _Action(required=("id",), send=_revoke, show=_show_revoked),
}

COMMANDS = (
    Command(
        name="keys",
        help="list, issue, date and revoke a running gateway's keys",
        arguments=(
            CONFIG,
            Argument("action", nargs="?", default="list", choices=tuple(_ACTIONS)),
            Argument("id", nargs="?", help="of the key to expire or revoke"),
            Argument("--name", help="of the key to issue"),
            Argument("--expires", metavar="WHEN", help="such as 30d, 2030-01-31 or never"),
            Argument("--limits", metavar="YAML", help="such as 'requests: 60/min'"),
            Argument("--budget", metavar="YAML", help="such as 'usd: 50/month'"),
            Argument("--models", nargs="+", metavar="NAME"),
            ADMIN_URL,
            Argument("--team", metavar="NAME"),
            Argument("--json", action="store_true", help="print the answer as JSON"),
        ),
        run=_keys,
    ),
)
