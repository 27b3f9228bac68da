"""The fuzzer's checks, on its starting inputs and on each input that it once failed with."""

import pytest

from tests.endurance.parsers import TARGETS

FINDINGS = {"envelope": [rb'{"model":"m","input":"\ud8ction"}']}


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_keeps_its_promise(name):
    check, seeds = TARGETS[name]
    for data in (*seeds, *FINDINGS.get(name, ())):
        check(data)
        check(data[: len(data) // 2])
