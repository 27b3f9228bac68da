"""A running gateway still has every released route, JSON field, header, metric and field of the log."""

import json

import pytest
import uvloop

from tests.promises.surface import ENVIRONMENT, gone
from tests.promises.tour import metrics_in, take_the_tour
from tests.support.gateway import config_for, served


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return uvloop.run(take_the_tour(tmp_path_factory.mktemp("tour")))


@pytest.mark.parametrize("name", ["routes", "fields", "headers", "metrics", "access_log"])
def test_nothing_released_is_gone(found, name):
    assert gone(name, found[name]) == []


async def test_the_metrics_of_workers_are_kept(tmp_path, provider, redis):
    path = tmp_path / "scallion.yaml"
    path.write_text(json.dumps(config_for(provider.url, workers=2, store=f"redis://127.0.0.1:{redis.port}")))
    async with served("serve", "--config", path, env=ENVIRONMENT) as gateway:
        scraped = await gateway.send(f"{gateway.admin_url}/metrics", key=None)
    assert gone("metrics_of_workers", set(metrics_in(scraped.body.decode()))) == []
