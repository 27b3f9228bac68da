"""Checks the settings of the process: its workers and its listeners."""

from pathlib import Path

from gateway.config.errors import ConfigErrors
from gateway.config.schema import Config

_MAX_WORKERS = 256


def check_process(config: Config, errors: ConfigErrors) -> None:
    if config.workers > _MAX_WORKERS:
        errors.add(("workers",), f"must be at most {_MAX_WORKERS}")
    elif config.workers > 1:
        _check_stores_are_shared(config, errors)
    # Port 0 asks for any free port, so both listeners may have it.
    if config.listen == config.admin.listen and config.listen.port != 0:
        errors.add(("admin", "listen"), "is the same as `listen`; give it a port of its own")


def _check_stores_are_shared(config: Config, errors: ConfigErrors) -> None:
    # A `store` that was bad has been replaced by the default, which is a file.
    if isinstance(config.store.ledger, Path) and not errors.has_any(("store",)):
        reason = "each worker would count the embedded store's limits by itself"
        errors.add(("workers",), f"more than 1 needs Redis or Valkey as the `store`: {reason}")
    elif isinstance(config.store.sessions, Path):
        cause = "a file has one owner, so with more than one worker this needs Redis"
        errors.add(("store", "sessions"), cause)
