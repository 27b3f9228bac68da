"""A store that a release wrote opens whole: today's gateway answers from it as that release did.

`record_stores.py` wrote the dumps, and beside each the release's own answers.
"""

import json
from pathlib import Path

import pytest

from tests.promises.stored import go_on, read_everything, restore, settings

STORES = Path(__file__).parent / "stores"


def losses(before, now, path=""):
    """Where `now` differs from `before`, other than by having more fields."""
    if isinstance(before, dict) and isinstance(now, dict):
        for name, value in before.items():
            yield from losses(value, now.get(name), f"{path}.{name}")
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for index, value in enumerate(before):
            yield from losses(value, now[index], f"{path}[{index}]")
    elif before != now:
        yield f"{path} was {before!r}, and is {now!r}"


@pytest.mark.parametrize("name", ["0.1.0/sqlite.sql", "0.1.0/redis.json"])
async def test_everything_is_there_and_goes_on(start, provider, redis, tmp_path, name):
    path = STORES / name
    answers = json.loads(path.with_suffix(".answers").read_text())
    gateway = await start(store=restore(path, tmp_path, redis), **settings(tmp_path, provider))
    read = await read_everything(gateway, answers["kept"])
    assert list(losses(answers["read"], read)) == []
    went_on = await go_on(gateway, provider, answers["kept"])
    assert list(losses(answers["went_on"], went_on)) == []
    await start.stop()
