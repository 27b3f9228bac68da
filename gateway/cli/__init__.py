"""The `scallion` command. It exits 2 for a fault in the config or the arguments, and 1 for any other."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO

import uvloop

from gateway.cli import approvals, chat, demo, keys, usage
from gateway.cli.client import CommandError
from gateway.config import ConfigError, Loaded, load
from gateway.config.json_schema import json_schema
from gateway.config.starter import starter_config
from gateway.http.sockets import ListenError
from gateway.runtime import process
from gateway.runtime.gateway import Gateway
from gateway.runtime.workers.supervisor import Supervisor, WorkerError
from middleware.store import StoreError

_DEFAULT_CONFIG = Path("scallion.yaml")
_ARGUMENTS_OF = {
    "keys": keys.add_arguments,
    "grant": keys.add_grant_arguments,
    "usage": usage.add_arguments,
    "approvals": approvals.add_arguments,
    "audit": approvals.add_audit_arguments,
    "chat": chat.add_arguments,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except ConfigError as error:
        print(error, file=sys.stderr)
        return 2
    except (ListenError, StoreError, WorkerError, CommandError) as error:
        print(f"scallion: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        sys.stdout = None
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scallion", description="An agent gateway.")
    parser.add_argument("--version", action="version", version=f"scallion {version('scallion')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, does in (
        ("serve", _serve, "run the gateway"),
        ("demo", _demo, "run it on loopback with a built-in demo model, and no config"),
        ("init", _init, "write a short config with fresh keys"),
        ("check", _check, "validate a config"),
        ("explain", _explain, "print each stack, and the source compiled from it"),
        ("schema", _schema, "print the config's JSON Schema, for an editor"),
        ("keys", keys.run, "list, issue, date and revoke a running gateway's keys"),
        ("grant", keys.run_grant, "top a budget up for its current period"),
        ("usage", usage.run, "show a running gateway's usage, or export or import its ledger"),
        ("approvals", approvals.run, "list what waits for a person, and approve or deny it"),
        ("audit", approvals.run_audit, "show the audit log, the newest first"),
        ("chat", chat.run, "talk to an agent of a running gateway"),
    ):
        command = commands.add_parser(name, help=does, description=f"{does.capitalize()}.")
        command.set_defaults(run=run)
        if name == "demo":
            command.add_argument("--port", type=_port, help="default: 8080, or a free port if that is taken")
            command.add_argument("--admin-port", type=_port, metavar="PORT", help="likewise, with 8081")
            command.add_argument(
                "--traffic", action=argparse.BooleanOptionalAction, default=True, help="of made-up teams"
            )
        elif name != "schema":
            command.add_argument(
                "-c",
                "--config",
                type=Path,
                default=_DEFAULT_CONFIG,
                metavar="FILE",
                help="default: %(default)s",
            )
        if name in _ARGUMENTS_OF:
            _ARGUMENTS_OF[name](command)
    return parser


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError("expected a port from 0 to 65535")
    return int(text)


def _build(loaded: Loaded, log_to: BinaryIO | None = None) -> Gateway:
    process.log_to_stderr(loaded.secrets())
    gateway = Gateway(loaded, log_to=log_to)
    process.log_to_stderr(gateway.services.secrets)  # which a reload adds to
    for warning in loaded.errors.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return gateway


def _serve(arguments: argparse.Namespace) -> None:
    def announce(url: str, admin_url: str) -> None:
        process.log.info("serving on %s, admin on %s", url, admin_url)

    gateway = _build(loaded := load(arguments.config), process.raw_stdout())
    if loaded.config.workers > 1:
        uvloop.run(Supervisor(loaded).run(announce))
    else:
        uvloop.run(process.serve(gateway, lambda: announce(gateway.url, gateway.admin_url), watch=True))


def _demo(arguments: argparse.Namespace) -> None:
    process.log_to_stderr([])
    uvloop.run(demo.run(arguments.port, arguments.admin_port, arguments.traffic, process.raw_stdout()))


def _init(arguments: argparse.Namespace) -> None:
    path: Path = arguments.config
    try:
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(starter_config())
    except FileExistsError:
        raise ConfigError(
            f"{path}: exists already, and was left as it is; name another with --config"
        ) from None
    except OSError as error:
        raise ConfigError(f"{path}: can't be written: {error.strerror}") from None
    print(f"Wrote {path}, with a key for one team and an admin key. Next:")
    print("  export OPENAI_API_KEY=... ANTHROPIC_API_KEY=...    # the providers' own keys")
    print(f"  scallion serve --config {shlex.quote(str(path))}")


def _check(arguments: argparse.Namespace) -> None:
    config = _build(load(arguments.config)).config
    keys = sum(len(team.keys) for team in config.teams.values())
    counts = {
        "provider": len(config.providers),
        "model": len(config.models),
        "team": len(config.teams),
        "key": keys,
    }
    summary = ", ".join(f"{count} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items())
    print(f"{arguments.config} is valid: {summary}.")


def _schema(arguments: argparse.Namespace) -> None:
    print(json.dumps(json_schema(), indent=2))


def _explain(arguments: argparse.Namespace) -> None:
    gateway = _build(load(arguments.config)).current
    for team, (names, stack) in gateway.stacks.stacks.items():
        whose = f"Team {team}" if team else "Every team without a stack of its own"
        print(f"# {whose}, outermost first: {', '.join(names)}\n\n{stack.source()}")
    for name, agent in gateway.agents.items():
        for scope, stack in gateway.runner.compile(agent).stacks.items():
            print(f"# Agent {name}, each {'turn' if scope == 'turn' else 'tool call'}\n\n{stack.source()}")
    if gateway.mcp is not None:
        print(f"# /mcp, each tool call\n\n{gateway.mcp.stack.source()}")
