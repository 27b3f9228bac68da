"""`scallion usage`: a client of a running gateway's admin listener."""

import argparse
import asyncio
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from gateway.cli.client import ADMIN_KEY_VARIABLE, Client, CommandError, admin_client
from gateway.cli.tables import print_csv, print_table
from gateway.config import ConfigError
from middleware.store import transfer

_RECORDS_A_REQUEST = 1_000
_COLUMNS = ("requests", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=f"of the admin listener; the key is then ${ADMIN_KEY_VARIABLE}, if set")
    parser.add_argument("--team", metavar="NAME", help="only this team")
    parser.add_argument("--from", metavar="DATE", help="the first day, in UTC; default: the month's")
    parser.add_argument("--to", metavar="DATE", help="the last day; default: today")
    parser.add_argument("--by", metavar="GROUPS", help="any of day, team, key and model, with commas between")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--format", choices=("table", "csv", "json"))
    for form in ("csv", "json"):
        action.add_argument(
            f"--{form}", dest="format", action="store_const", const=form, help=f"--format {form}"
        )
    action.add_argument(
        "--export", type=Path, metavar="FILE", help="write the ledger to FILE, or - for stdout"
    )
    action.add_argument(
        "--import", type=Path, metavar="FILE", dest="source", help="add an exported ledger; safe to repeat"
    )


def run(arguments: argparse.Namespace) -> None:
    query = {name: value for name in ("from", "to", "by") if (value := getattr(arguments, name)) is not None}
    if query and (arguments.export or arguments.source):
        raise ConfigError("--from, --to and --by are for a report; a ledger is exported and imported whole")
    admin = admin_client(arguments)
    try:
        if query or arguments.format in ("csv", "json"):
            asyncio.run(
                _report(admin, query | ({"team": arguments.team} if arguments.team else {}), arguments.format)
            )
        elif arguments.export:
            asyncio.run(_export(admin, arguments.export, arguments.team))
        elif arguments.source:
            asyncio.run(_import(admin, arguments.source, arguments.team))
        else:
            asyncio.run(_show(admin, arguments.team))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(f"{arguments.export or arguments.source}: {error.strerror}") from None


async def _show(admin: Client, team: str | None) -> None:
    async with admin.request("GET", "/admin/usage") as response:
        report = await response.json()
    if team is not None and team not in report["teams"]:
        raise CommandError("the gateway has no such team")
    shown = {**report["teams"], "(all)": report["org"]} if team is None else {team: report["teams"][team]}
    head = ("this month", *_COLUMNS, "usd")
    print_table(head, [[name, *(usage[column] for column in head[1:])] for name, usage in shown.items()])


async def _report(admin: Client, query: dict[str, str], form: str | None) -> None:
    async with admin.request("GET", "/admin/usage/report", params=query) as response:
        report = await response.json()
    if form == "json":
        print(json.dumps(report))
    else:
        head = (*report["by"], *_COLUMNS, "usd", "estimated_usd")
        (print_csv if form == "csv" else print_table)(
            head, [[row[name] for name in head] for row in report["rows"]]
        )


async def _export(admin: Client, path: Path, team: str | None) -> None:
    async def fetch(output: IO[bytes]) -> None:
        async with admin.request("GET", "/admin/ledger", params={"team": team} if team else {}) as response:
            async for part in response.content.iter_any():
                output.write(part)
        output.flush()

    if str(path) == "-":
        await fetch(sys.stdout.buffer)
    elif path.exists() and not path.is_file():
        with path.open("wb") as device:
            await fetch(device)
    else:
        # Yesterday's backup stays whole until today's is.
        with tempfile.TemporaryDirectory(dir=(target := path.resolve()).parent) as folder:
            with Path(folder, "ledger").open("w+b") as file:
                await fetch(file)
                os.fsync(file.fileno())
                if not (count := _count(file, path, None)) and team is not None:
                    raise CommandError(f"the ledger has no record of that team, so {path} was left as it is")
            os.replace(file.name, target)
        print(f"Exported {count:,} records to {path}.")


async def _import(admin: Client, path: Path, team: str | None) -> None:
    with tempfile.TemporaryFile() as file:
        # A copy can be read twice, which a pipe can't: nothing is sent until all of it has proved valid.
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as source:
            shutil.copyfileobj(source, file)
        if not (count := _count(file, path, team)) and team is not None:
            raise CommandError(f"{path} has no record of that team")
        header, records = _read(file, team)
        while part := list(islice(records, _RECORDS_A_REQUEST)):
            body = transfer.encode_lines([header, *part, transfer.End(len(part))])
            async with admin.request("POST", "/admin/ledger", data=body):
                pass
    print(f"Imported {count:,} records from {path}. What the ledger had of them already was not added again.")


def _read(file: IO[bytes], team: str | None) -> tuple[transfer.Header, Iterator[transfer.Record]]:
    file.seek(0)
    header, records = transfer.read(file)
    return header, (record for record in records if team is None or transfer.belongs_to(record, team))


def _count(file: IO[bytes], path: Path, team: str | None) -> int:
    try:
        return sum(1 for _ in _read(file, team)[1])
    except ValueError as error:
        raise CommandError(f"{path} can't be used: {error}") from None
