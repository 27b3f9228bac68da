"""Loads tests/gateway/dialects/fixtures/NAME.yaml for each dialect in the registry that converses.

Each file says the same things in its own dialect. A reply is given as `whole`, as `events`, or as both.

- `request`: a system text, an image, a tool, its call and its result.
- `replies`: those named `text...` say "Hello there". Those named `calls...` reason, speak and call twice.
- `unknown`: a reply that says "Hello", with a `part` of a type that no reader knows.
- `endings`: replies that `failed`, or that said "Hello" and ended for `max_tokens` or with a `refusal`.
"""

import json
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from gateway.dialects import CONVERSATION_DIALECTS
from tests.support import wire

_FOLDER = Path(__file__).parents[1] / "gateway" / "dialects" / "fixtures"
FIXTURES = {name: yaml.safe_load((_FOLDER / f"{name}.yaml").read_text()) for name in CONVERSATION_DIALECTS}


class Sample(NamedTuple):
    """One reply as a provider sends it: a `body`, or else `events`."""

    dialect: str
    name: str
    body: bytes | None = None
    events: list[bytes] | None = None

    @property
    def streamed(self):
        return self.events is not None


def samples_of(dialect, name, case):
    samples = []
    if "whole" in case:
        samples.append(Sample(dialect, name, body=json.dumps(case["whole"]).encode()))
    if "events" in case:
        samples.append(Sample(dialect, name, events=[_framed(event) for event in case["events"]]))
    return samples


def for_each_sample(cases_in):
    """Gives a test each `sample` of the cases, by name, that `cases_in` picks from a dialect's fixtures."""
    samples = []
    for dialect, fixtures in FIXTURES.items():
        for name, case in cases_in(fixtures).items():
            samples += samples_of(dialect, name, case)
    return pytest.mark.parametrize("sample", samples, ids=_label)


def _label(sample):
    form = "events" if sample.streamed else "whole"
    return f"{sample.dialect}: {sample.name}, {form}"


def _framed(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    return wire.event(event, named="type" in event)
