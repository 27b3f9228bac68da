"""What a gateway charges for a reply of the test's own making."""

import pytest

from tests.support import wire
from tests.support.provider import reply

BUDGET = {"budget": {"usd": "1000/day"}}


async def charged(gateway, provider, dialect, fields, **asked):
    """The dollars for one call whose reply has these `fields`. They compare to the nano-dollar."""
    before = (await gateway.usage())["usd"]
    provider.will(reply(wire.whole(dialect) | fields))
    got = await gateway.call(dialect, **asked)
    assert got.status == 200, got.body
    return pytest.approx((await gateway.usage())["usd"] - before, abs=1e-10, rel=0)


def tokens(fresh, output, **more):
    """Usage as Messages and Responses spell it."""
    return {"input_tokens": fresh, "output_tokens": output, **more}


def chat_tokens(prompt, output, **more):
    return {"prompt_tokens": prompt, "completion_tokens": output, **more}
