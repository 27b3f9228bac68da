"""A second provider, for the tests of routing."""

import pytest

from tests.support import wire
from tests.support.gateway import NO_RETRY, PRICE
from tests.support.provider import Provider

DEAR = {"input": 20, "output": 100}
ALL = [*wire.DIALECTS, "embeddings"]


@pytest.fixture
async def spare():
    async with Provider().running() as running:
        yield running


@pytest.fixture
def two(provider, spare):
    """`m` on `p`; `q` is its standby, shares it by weight, or serves its fallback."""

    def config(how="standby", p=None, **overrides):
        providers = {
            name: {"base_url": each.url, "dialects": ALL} for name, each in (("p", provider), ("q", spare))
        }
        providers["p"] |= p or {}
        models = {"m": {"targets": [{"provider": "p", "weight": 3}], "price": PRICE}}
        if how == "fallback":
            models["m"]["fallbacks"] = ["other"]
            models["other"] = {"targets": [{"provider": "q"}], "price": DEAR}
        else:
            models["m"]["targets"].append({"provider": "q", "weight": int(how == "weighted")})
        return {"providers": providers, "models": models, "stack": NO_RETRY} | overrides

    return config
