"""Programs that are not Python's. They are installed under .tools where that can be done."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools"


def require(found, name):
    """Without it a test is skipped, which under CI is a failure."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {name}")
    return found


def installed(program, installer, *arguments):
    """`program`, after running the installer if it is missing."""
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / "installing").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests run in several processes
        if program.exists():
            return program
        require(shutil.which(installer), f"{program.name}, or {installer} to install it")
        ran = subprocess.run([installer, *map(str, arguments)], capture_output=True, text=True)
        require(program.exists(), f"{program.name}, which {installer} could not install: {ran.stderr[-500:]}")
    return program
