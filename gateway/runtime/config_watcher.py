"""Notices that the config file has changed.

It polls the file's content, and so also sees a symlink swapped, as for a Kubernetes ConfigMap. A change
counts only once two polls in a row agree, since the file may be half written.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path

from gateway.config import ConfigError, Loaded
from gateway.config.load import read

_POLL_SECONDS = 0.5


async def watch_config_file(loaded: Loaded, on_change: Callable[[], None]) -> None:
    """Calls `on_change` once for each change, until cancelled. A config from a pipe is not watched."""
    if not loaded.path.is_file():
        return
    last_reported = loaded.source
    previous = loaded.source
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        current = await _content_of(loaded.path)
        has_settled = current == previous
        if has_settled and current != last_reported:
            last_reported = current
            on_change()
        previous = current


async def _content_of(path: Path) -> bytes:
    """A file that can't be read counts as empty, and the reload that follows reports the cause."""
    try:
        return await asyncio.to_thread(read, path)
    except ConfigError:
        return b""
