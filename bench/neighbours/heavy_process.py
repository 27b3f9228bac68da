"""Team A's process.

It prepares its case and prints a line. After a line on its standard input it acts, and at the end of that
input it prints what the gateway answered it.
"""

import asyncio
import json
import os
import socket
import sys
from contextlib import suppress

import uvloop

from bench.neighbours.cases import CASES
from bench.neighbours.heavy_team import HeavyProvider, HeavyTeam


async def main(name, port, admin_port, provider_socket):
    case = CASES[name]
    await asyncio.get_running_loop().create_server(HeavyProvider, sock=provider_socket)
    team = HeavyTeam(port, admin_port)
    action = await case.prepare(team)
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    acting = asyncio.create_task(action)
    await asyncio.to_thread(sys.stdin.read)
    acting.cancel()
    with suppress(asyncio.CancelledError):
        await acting
    print(json.dumps(team.statuses), flush=True)


if __name__ == "__main__":
    os.nice(19)  # A's callers would be on other machines.
    name, port, admin_port, descriptor = sys.argv[1:]
    uvloop.run(main(name, int(port), int(admin_port), socket.socket(fileno=int(descriptor))))
