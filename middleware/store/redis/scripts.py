"""The Lua scripts, from the files of `lua/`. A script is read when it is first used."""

import hashlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple

FORMAT_VERSION = 1
"""Of what the scripts store. Each script has it as `FORMAT`, and refuses data of another."""

LEDGER_FILES = ("state", "buckets", "usage", "leases", "admission", "operations")
"""The ledger's one script, in order: each file uses the locals of those before it."""


class Script(NamedTuple):
    source: bytes
    digest: str
    """The name by which Redis knows it, once it has run it."""


@cache
def script_of(*names: str) -> Script:
    """The script that these files make when they are joined."""
    folder = files(__package__) / "lua"
    source = b"\n".join((folder / f"{name}.lua").read_bytes() for name in names)
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest())
