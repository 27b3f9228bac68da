import pytest

from tests.agents import toys
from tests.support.agents import says


@pytest.fixture(autouse=True)
def log():
    toys.log.clear()
    toys.gates.clear()
    toys.thread_gate.clear()
    yield toys.log
    toys.thread_gate.set()


@pytest.fixture
def provider(provider):
    provider.otherwise = says("Done.")
    return provider
