"""A short run of the soak, with all of its checks."""

import pytest

from tests.endurance import soak

pytestmark = pytest.mark.slow


@pytest.mark.timeout(240)
async def test_a_minute_of_the_soak():
    assert await soak.main(seed=1, minutes=1)
