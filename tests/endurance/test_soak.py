"""A short run of the soak, with all of its checks."""

import pytest

from tests.endurance import soak

pytestmark = pytest.mark.slow


@pytest.mark.timeout(240)
async def test_a_minute_of_the_soak(caplog):
    caplog.set_level("CRITICAL", "aiohttp.server")  # or the provider's errors would bury a failed check
    assert await soak.main(seed=1, minutes=1)
