"""What `agent/NAME` takes from a client, and what a client's plainest code can rely on in its reply."""

import pytest

from tests.support import wire
from tests.support.agents import heard, hosting

pytestmark = pytest.mark.usefixtures("agent_setup")

HI = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize("dialect", wire.DIALECTS)
async def test_system_text_arrives_in_any_dialects_form_and_empty_messages_are_skipped(
    start, provider, dialect
):
    gateway = await start(**hosting())
    field = "input" if dialect == "responses" else "messages"
    empty = [{"content": "Nobody's."}, {"role": "assistant"}, {"role": "assistant", "content": None}]
    for fields in (
        {"system": "Be brief.", field: [*empty, HI]},
        {"instructions": "Be brief.", field: [HI]},
        {field: [{"role": "developer", "content": "Be brief."}, HI]},
    ):
        response = await gateway.send(wire.PATHS[dialect], {"model": "agent/helper", **fields})
        asked = heard(provider.seen[-1])
        assert (response.status, asked.instructions, asked.items) == (200, "Be brief.", [("user", "Hi")])


async def test_every_chat_chunk_before_the_finish_has_content(start):
    gateway = await start(**hosting())
    text = ""
    async with gateway.openai() as sdk:
        async for chunk in await sdk.chat.completions.create(
            model="agent/helper", messages=[HI], stream=True
        ):
            if not chunk.choices[0].finish_reason:
                text += chunk.choices[0].delta.content
    assert text == "Done."
