"""A running gateway still has every released route, JSON field, header, metric and field of the log."""

import asyncio
import json

import pytest
import uvloop

from tests.promises.surface import ENVIRONMENT, gone
from tests.promises.tour import metrics_in, take_the_tour
from tests.support.gateway import config_for, served, until
from tests.support.provider import answer

pytestmark = pytest.mark.slow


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


async def test_a_queue_keeps_its_metric_and_its_field_in_the_log(start, provider, clock, tmp_path):
    stack = ["metrics", {"rate_limit": {"wait": "30s"}}]
    gateway = await start(stack=stack, team={"limits": {"concurrency": 1}})
    release = asyncio.Event()
    provider.will(answer(after=release))
    both = asyncio.gather(gateway.call(), gateway.call())
    await until(lambda: gateway.metric("gateway_waiting"))
    scraped = await gateway.send(f"{gateway.admin_url}/metrics", key=None)
    clock.advance(1)
    release.set()
    await both
    await start.stop()
    assert "gauge gateway_waiting{team}" in set(metrics_in(scraped.body.decode()))
    lines = (tmp_path / "access.log").read_text().splitlines()
    assert 1000 in [json.loads(line).get("waited_ms") for line in lines]
