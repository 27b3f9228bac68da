"""What released versions offer, as the files in `released/` list it: one fact to a line.

A line is added when its feature is released, and is never edited or removed.
"""

from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released")
ENVIRONMENT = {"PYTHONPATH": str(ROOT)}
"""All that a process under test is given, so that it runs this checkout."""


def released(name):
    lines = (RELEASED / f"{name}.txt").read_text().splitlines()
    facts = [line for line in lines if line and not line.startswith("#")]
    assert facts, f"{name}.txt lists nothing"
    return facts


def gone(name, offered):
    """The facts in a file that are no longer true. Whatever else is offered is welcome."""
    return [fact for fact in released(name) if fact not in offered]
