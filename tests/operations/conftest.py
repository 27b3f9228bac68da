from tests.agents.conftest import log, provider  # noqa: F401
