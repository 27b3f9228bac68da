"""Servers that are not ours, run on loopback with a clean environment."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from tests.support.outside import require


def debians(name, package=None):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return require(found, f"{name}: apt-get install {package or name}")


@contextmanager
def running(*command, cwd=None):
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*map(str, command)], env={}, cwd=cwd, stdout=quiet, stderr=quiet) as process:
        try:
            yield process
        finally:
            process.kill()
