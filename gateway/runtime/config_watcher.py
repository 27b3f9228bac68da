"""Notices that the config file, or the catalogue of prices that it names, has changed.

It polls, and so also sees a symlink swapped, as for a Kubernetes ConfigMap. A change counts only once two
polls in a row agree, since the file may be half written.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gateway.config import ConfigError, Loaded
from gateway.config.load import read

_POLL_SECONDS = 0.5


class _Seen(NamedTuple):
    config: bytes
    catalogue: tuple[int, ...]
    """What changes when the catalogue is written or replaced. It is too large to read at each poll."""


async def watch_config_file(in_force: Callable[[], Loaded], on_change: Callable[[], None]) -> None:
    """Calls `on_change` once for each change, until cancelled. A config from a pipe is not watched."""
    loaded = in_force()
    if not loaded.path.is_file():
        return
    catalogue = _catalogue_of(loaded)
    last_reported = _Seen(loaded.source, await asyncio.to_thread(_version_of, catalogue))
    previous = last_reported
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        named_before = catalogue
        catalogue = _catalogue_of(in_force())
        current = await asyncio.to_thread(_look, loaded.path, catalogue)
        if catalogue != named_before:  # the reload that named this file has read it
            last_reported = last_reported._replace(catalogue=current.catalogue)
        has_settled = current == previous
        if has_settled and current != last_reported:
            last_reported = current
            on_change()
        previous = current


def _catalogue_of(loaded: Loaded) -> Path | None:
    return None if loaded.config.catalogue is None else loaded.folder / loaded.config.catalogue


def _look(config: Path, catalogue: Path | None) -> _Seen:
    """A file that can't be read counts as empty, and the reload that follows reports the cause."""
    try:
        content = read(config)
    except ConfigError:
        content = b""
    return _Seen(content, _version_of(catalogue))


def _version_of(path: Path | None) -> tuple[int, ...]:
    if path is None:
        return ()
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns
