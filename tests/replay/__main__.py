import gc
import logging
import os
import sys
from pathlib import Path

import uvloop

from tests.replay.exchanges import BadFile, read_exchanges


def main(arguments):
    try:
        if len(arguments) != 1 or not arguments[0]:
            raise BadFile("Name one file of exchanges: make replay FILE=exchanges.jsonl.xz")
        exchanges = read_exchanges(Path(arguments[0]))
    except BadFile as error:
        print(f"{error}\ntests/replay/__init__.py describes the format.", file=sys.stderr)
        return 2
    from tests.replay.player import replay  # here, so that a bad file is told at once

    print(f"Playing {len(exchanges):,} exchanges.", flush=True)
    report = uvloop.run(replay(exchanges))
    print(report)
    return 1 if report.failures else 0


if __name__ == "__main__":
    # The SDKs read keys and proxies from the environment, and the gateway where to send its traces.
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "OTEL_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    logging.disable(logging.WARNING)  # The gateway warns of each recorded error.
    gc.set_threshold(100_000)  # The SDKs bring a million objects that last.
    sys.exit(main(sys.argv[1:]))
