"""What the model is shown: compaction, and passages from a folder."""

import random

import pytest

from tests.support import wire
from tests.support.agents import calls, heard, hosting, says, session, turn
from tests.support.gateway import model
from tests.support.provider import reply

pytestmark = pytest.mark.usefixtures("agent_setup")

WINDOW = 4_000


def is_summary(seen):
    return heard(seen).instructions.startswith("Summarise")


async def start_small(start, **options):
    return await start(models={"m": model(context_window=WINDOW)}, **hosting({"repeat": {}}, **options))


def long_output(characters):
    return ("repeat", {"text": "x", "times": characters})


async def test_old_tool_output_is_shrunk_first_and_the_transcript_stays_whole(start, provider):
    gateway = await start_small(start)
    provider.will(*[calls(long_output(5_000))] * 3)
    result = await turn(gateway)
    assert [[len(each) > 300 for each in heard(seen).results.values()] for seen in provider.seen[2:]] == [
        [True, True],
        [False, False, True],
    ]
    stored = (await session(gateway, result["session"]))["transcript"]
    assert [len(each["content"]) for each in stored if each["role"] == "tool"] == [5_000] * 3


@pytest.mark.slow
@pytest.mark.parametrize("dialect", wire.DIALECTS)
@pytest.mark.parametrize("seed", range(3))
async def test_compaction_never_parts_a_call_from_its_result_nor_passes_the_window(
    start, provider, dialect, seed
):
    chance, gateway = random.Random(seed), await start_small(start, dialect=dialect)

    async def rambling(request, seen):
        if is_summary(seen):
            return await says(f"Summary {seen.number}.")(request, seen)
        asked = [long_output(chance.choice((10, 900, 30_000))) for _ in range(chance.choice((0, 1, 1, 2, 3)))]
        return await says("word " * chance.randrange(1, 400), *asked, thinks=True)(request, seen)

    provider.otherwise = rambling
    for number in range(8):
        before = len(provider.seen)
        result = await turn(gateway, f"Question {number}.", session="s")
        assert result["status"] == "completed", result  # the provider refuses an orphan
        assert result["usage"]["requests"] == len(provider.seen) - before
        assert ("user", f"Question {number}.") in heard(provider.seen[-1]).items
    assert max(len(seen.body) for seen in provider.seen) < 4 * WINDOW
    last = max(seen.number for seen in provider.seen if is_summary(seen))
    assert heard(provider.seen[-1]).items[0][1].endswith(f"Summary {last}.")
    stored = (await session(gateway, "s"))["transcript"]
    assert sum(each["role"] == "assistant" for each in stored) == sum(
        not is_summary(seen) for seen in provider.seen
    )


@pytest.mark.parametrize(("options", "compacts"), [({}, True), ({"compaction": False}, False)])
async def test_the_providers_own_count_sets_it_off(start, provider, options, compacts):
    gateway = await start_small(start, **options)
    provider.will(says("Long ago. " * 50), says("Dense.", counts=wire.Counts(3_500, 20)))
    for _ in range(3):
        await turn(gateway, session="s")
    assert any(map(is_summary, provider.seen)) == compacts


def overflowing(longest):
    async def action(request, seen):
        too_long = reply({"error": {"message": "It is longer than the model's context length."}}, 400)
        said = says("Summary." if is_summary(seen) else "word " * 200)
        return await (too_long if len(seen.body) > longest else said)(request, seen)

    return action


@pytest.mark.parametrize(("dialect", "window"), [("chat", None), ("messages", 10**6), ("responses", None)])
async def test_a_prompt_that_the_provider_finds_too_long_is_compacted(start, provider, dialect, window):
    known = {"context_window": window} if window else {}
    gateway = await start(models={"m": model(**known)}, **hosting(dialect=dialect))
    provider.otherwise = overflowing(5_000)
    for number in range(7):
        result = await turn(gateway, f"Question {number}.", session="s", stream=number % 2 == 1)
        assert result["status"] == "completed", result
    assert any(map(is_summary, provider.seen))


@pytest.mark.parametrize("options", [{}, {"compaction": False}])
async def test_a_prompt_that_cannot_be_made_to_fit_fails_by_that_name(start, provider, options):
    gateway = await start(**hosting(**options))
    provider.otherwise = overflowing(5_000)
    await turn(gateway, session="s")
    result = await turn(gateway, "long " * 2_000, session="s")
    assert (result["error"]["code"], len(provider.seen) < 7) == ("context_length_exceeded", True)
    after = await turn(gateway, session="s")
    assert after["status"] == ("failed" if options else "completed")


async def test_passages_come_from_a_folder_and_an_input_is_never_a_query(start, provider, tmp_path):
    (folder := tmp_path / "kb" / "policies").mkdir(parents=True)
    (folder / "returns.md").write_text(
        "# Returns\r\n\r\nKettles are returned in 30 days.\r\n\r\n# Gifts\r\n\r\nWrapped."
    )
    (folder / "café.txt").write_text("Crème brûlée is not shipped. " * 500, encoding="utf-16")
    (folder / ".hidden.md").write_text("kettle secrets")
    gateway = await start(**hosting(retrieval={"folder": "kb", "passages": 2}))
    for asked, expected in [
        (
            "Is my kettle OK?",
            ['{"text":"# Returns\\n\\nKettles are returned in 30 days.","source":"policies/returns.md"}'],
        ),
        ('gifts" OR NEAR(* - text:', ['{"text":"# Gifts\\n\\nWrapped.","source":"policies/returns.md"}']),
        ("?! the _", []),
    ]:
        await turn(gateway, asked)
        assert heard(provider.seen[-1]).items[0][1].splitlines()[1:-2] == expected
    await turn(gateway, "creme")
    assert [
        1_000 < len(line) < 1_300 for line in heard(provider.seen[-1]).items[0][1].splitlines()[1:-2]
    ] == [True] * 2
