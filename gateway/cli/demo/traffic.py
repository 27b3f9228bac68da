"""Made-up teams at work, so that the console has something to show. Their calls are real ones."""

import asyncio
import random
from contextlib import suppress

import aiohttp

from middleware.limits.daily_usage import Totals
from middleware.limits.periods import date_of
from middleware.store.base import Store
from middleware.store.transfer import UsageRecord

_HABITS = (
    ("research", "demo-large", 3.0),
    ("research", "demo-small", 1.0),
    ("support", "demo-small", 2.0),
    ("support", "demo", 1.5),
    ("billing", "demo", 1.0),
)
"""A team, a model and how much it is used."""
_NANO_A_TOKEN = {"demo-small": 1_000, "demo": 3_000, "demo-large": 10_000}
_DAYS = 29


async def invent_a_past(store: Store) -> None:
    chance, today, records = random.Random(1), store.ledger.today(), []
    for day in range(today - _DAYS, today):
        for team, model, weight in _HABITS:
            calls = round(weight * chance.uniform(150, 300) * (0.35 if date_of(day).weekday() > 4 else 1))
            cost = calls * (2_000 + 5 * 200) * _NANO_A_TOKEN[model]
            records.append(
                UsageRecord.of(
                    (day, team, "agents", model), Totals(calls, calls * 2_000, calls * 200, cost=cost), {}
                )
            )
    await store.take_in("demo", records)


async def keep_calling(url: str) -> None:
    async def post(team: str, path: str, body: object) -> None:
        with suppress(aiohttp.ClientError):
            async with http.post(
                url + path, json=body, headers={"x-api-key": f"demo-{team}-key"}
            ) as response:
                await response.read()

    async with aiohttp.ClientSession() as http, asyncio.TaskGroup() as calls:
        calls.create_task(post("support", "/v1/agents/refunds/turns", {"input": "Refund my order."}))
        while True:
            team, model, _ = random.choices(_HABITS, [weight for *_, weight in _HABITS])[0]
            messages = [{"role": "user", "content": "Hello. " * random.randrange(50, 1_500)}]
            calls.create_task(
                post(team, "/v1/chat/completions", {"model": model, "messages": messages, "stream": True})
            )
            await asyncio.sleep(random.expovariate(3))
