"""Fuzzes one of `parsers.TARGETS` with atheris. The other arguments are libFuzzer's."""

import sys

import atheris

with atheris.instrument_imports(include=["gateway", "middleware"]):
    from tests.endurance.parsers import TARGETS
from tests.support.outside import TOOLS

program, name, *options = sys.argv
check, seeds = TARGETS[name]
(corpus := TOOLS / "fuzz" / name).mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(seeds):
    (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup(
    [program, str(corpus), f"-artifact_prefix={corpus}-", "-max_len=4096", "-timeout=5", *options], check
)
atheris.Fuzz()
