"""`scallion serve`: runs the gateway, in this process or in workers under a supervisor.

The whole config is checked here first, so that an error in it is reported once and not by each worker.
"""

import argparse
import logging

from gateway.cli.command import CONFIG, Command, CommandError
from gateway.config import Loaded, load

log = logging.getLogger("scallion")


def _serve(arguments: argparse.Namespace) -> None:
    import uvloop

    from gateway.runtime import process
    from gateway.runtime.process_log import queue_output, unbuffered_stdout

    def on_ready() -> None:
        _announce(gateway.url, gateway.admin_url)

    loaded = load(arguments.config)
    queue_output()
    gateway = process.build_gateway(loaded, log_to=unbuffered_stdout())
    if loaded.config.workers > 1:
        _serve_with_workers(loaded)
    else:
        uvloop.run(process.serve(gateway, on_ready=on_ready, watch_config=True))


def _serve_with_workers(loaded: Loaded) -> None:
    import uvloop

    from gateway.runtime.workers.supervisor import WorkerError, supervise

    try:
        uvloop.run(supervise(loaded, on_ready=_announce))
    except WorkerError as error:
        raise CommandError(str(error)) from None


def _announce(url: str, admin_url: str) -> None:
    log.info("serving on %s, admin on %s", url, admin_url)


COMMANDS = (Command(name="serve", help="run the gateway", arguments=(CONFIG,), run=_serve),)
