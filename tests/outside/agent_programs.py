"""Installs Codex and Claude Code, and runs a module that drives them in a network namespace of its own."""

import os
import shutil
import subprocess
import sys

from tests.support.isolation import ISOLATED
from tests.support.outside import TOOLS, installed, require

PACKAGES = ("@openai/codex@0.177.3", "@anthropic-ai/claude-code@2.1.358")


def run_isolated(module, *arguments, home, seconds):
    """Returns what it printed. After `arguments` it is given the folder of the programs, and `home`."""
    programs = TOOLS / "agents/node_modules/.bin"
    installed(programs / "codex", "npm", "install", "--prefix", TOOLS / "agents", *PACKAGES)
    isolates = shutil.which("unshare") and subprocess.run([*ISOLATED, "true"]).returncode == 0
    require(isolates, "unshare, and the right to make a network namespace")
    command = [*ISOLATED, sys.executable, "-m", module, *arguments, programs, home]
    ran = subprocess.run(
        command, cwd=TOOLS.parent, env={"PATH": os.environ["PATH"]}, capture_output=True, timeout=seconds
    )
    assert ran.returncode == 0, ran.stderr.decode()
    return ran.stdout
