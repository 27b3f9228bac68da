"""A target's health is judged on evidence about the provider, whatever one team does."""

import asyncio

import pytest

from tests.support import wire
from tests.support.gateway import ADMIN_KEY, KEY, NO_RETRY, OTHER_KEY, until
from tests.support.provider import HANG, answer, hang, reply, stream
from tests.support.servers import free_port

A, B, C = KEY, OTHER_KEY, "team-c-secret"
TEAMS = {name: {"keys": {"k": {"secret": key}}} for name, key in zip("abc", (A, B, C), strict=True)}
DOWN = reply({}, 500)
LARGE = "word " * 40_000


def wait(seconds):
    return reply({"error": {"message": "Slow down."}}, 429, {"retry-after": str(seconds)})


async def servers(gateway, *keys, **fields):
    return "".join([(await gateway.call(key=key, **fields)).headers["x-gateway-provider"] for key in keys])


async def resting(gateway):
    status = (await gateway.send(f"{gateway.admin_url}/admin/status", key=ADMIN_KEY)).json
    names = [each["name"] for each in status["providers"] for _ in each["resting"]]
    assert await gateway.metric("gateway_targets_resting") == len(names)
    return names


@pytest.fixture
def gives_up(start, provider, clock):
    """Makes a call that `p` gets, and hangs up after some seconds."""

    async def give_up(gateway, key, seconds=5, meanwhile=None, **fields):
        calls = len(provider.seen)
        asking = asyncio.create_task(gateway.call(key=key, **fields))
        await until(lambda: len(provider.seen) > calls)
        await gateway.usage()  # by when the gateway has read what the provider sent
        clock.advance(seconds)
        if meanwhile:
            await meanwhile()
        records = len(start.records)
        asking.cancel()
        await until(lambda: len(start.records) > records)

    return give_up


@pytest.fixture
def thinks(provider, clock):
    """Makes a call that `p` answers after some seconds."""

    async def think(gateway, key, seconds):
        provider.will(answer(after=(go_on := asyncio.Event())))
        asking = asyncio.create_task(servers(gateway, key))
        await until(lambda: not provider.script)
        clock.advance(seconds)
        go_on.set()
        assert await asking == "p"

    return think


@pytest.mark.parametrize(
    "own",
    [
        {"service_tier": "flex"},
        {"prompt": LARGE},
        {"headers": {"openai-beta": "odd"}},
    ],
    ids=["tier", "size", "header"],
)
async def test_a_wait_for_one_kind_of_call_holds_up_no_other(start, two, provider, clock, own):
    gateway = await start(**two())
    provider.will(wait(600))
    assert await servers(gateway, A, **own) == "q"
    assert await servers(gateway, B, A) + await servers(gateway, B, **own) == "ppp"
    clock.advance(599)
    assert (await servers(gateway, A, **own), len(provider.seen), await resting(gateway)) == ("q", 4, [])
    clock.advance(1)
    assert await servers(gateway, A, **own) == "p"


@pytest.mark.parametrize("own", [{"service_tier": "flex"}, {"prompt": LARGE}], ids=["tier", "size"])
async def test_two_teams_special_calls_refuse_nobody_else(start, two, provider, spare, own):
    gateway = await start(**two(teams=TEAMS))
    provider.will(wait(600), wait(600))
    spare.will(wait(600), wait(600))
    assert [(await gateway.call(key=key, **own)).status for key in (A, B, A)] == [429] * 3
    assert await servers(gateway, C, A, B) == "ppp"


async def test_a_teams_own_deadline_moves_only_its_own_calls(start, two, provider, clock):
    gateway = await start(
        **two(stack=["metrics", "team"], team={"stack": [{"timeout": {"first_event": "200ms"}}]})
    )
    for _ in range(3):
        provider.will(hang)
        asking = asyncio.create_task(servers(gateway, A))
        await until(lambda: not provider.script)
        clock.advance(0.25)
        assert await asking == "q"
    assert (await resting(gateway), await servers(gateway, B, A, B)) == ([], "pqp")
    assert (await gateway.usage())["estimated_usd"] > 0


@pytest.mark.parametrize("fault", [DOWN, reply({}, 401), reply({}, 402), wait(2)])
async def test_calls_that_fail_while_others_are_served_are_no_evidence(start, two, provider, clock, fault):
    gateway = await start(**two())
    provider.will(*[fault] * 3)
    await servers(gateway, A, A, A)
    provider.script.clear()
    assert (await servers(gateway, B), await resting(gateway)) == ("p", [])
    for _ in range(2):
        clock.advance(20)
        provider.will(fault, DOWN)
        assert await servers(gateway, A, B, B) == "qqp"


async def test_an_outage_that_two_teams_meet_is_kept_from_the_rest(start, two, provider, clock):
    gateway = await start(**two(teams=TEAMS))
    provider.otherwise = DOWN
    assert (await servers(gateway, A, A, B, C, A, B), len(provider.seen)) == ("qqqqqq", 3)
    provider.otherwise = answer()
    clock.advance(5)
    assert (await servers(gateway, C, A, B), await resting(gateway)) == ("ppp", [])


async def test_a_provider_that_cannot_be_reached_needs_no_second_team(start, two):
    gateway = await start(**two(p={"base_url": f"http://127.0.0.1:{free_port()}/v1"}))
    assert await servers(gateway, A, A, A, B) == "qqqq"
    assert await gateway.metric("gateway_upstream_attempts_total", outcome="unreachable") == 3


async def test_all_wait_as_long_as_two_teams_are_told_to(start, two, provider, clock):
    gateway = await start(**two(teams=TEAMS))
    provider.will(wait(600), wait(30))
    assert (await servers(gateway, A, A), await resting(gateway)) == ("qq", ["p"])
    assert (await servers(gateway, B, C), len(provider.seen)) == ("qq", 2)
    clock.advance(30)
    assert await servers(gateway, C, B, A) == "ppq"


@pytest.mark.parametrize("probe", [DOWN, reply({}, 400)])
async def test_a_busy_team_does_not_take_every_probe(start, two, provider, clock, probe):
    gateway = await start(**two(teams=TEAMS))
    provider.will(DOWN, DOWN, DOWN, probe)
    await servers(gateway, B, B, C)
    clock.advance(5)
    await gateway.call()
    if probe is DOWN:
        clock.advance(10)
    assert await servers(gateway, A, B, A) == "qpp"


async def test_a_slow_probe_holds_its_turn_for_one_cooldown(start, two, provider, clock, gives_up):
    gateway = await start(**two(teams=TEAMS))
    provider.will(DOWN, DOWN, DOWN, hang)
    await servers(gateway, B, B, C)
    clock.advance(5)

    async def others_call():
        assert await servers(gateway, B) == "q"
        clock.advance(1)
        assert await servers(gateway, B) == "p"

    await gives_up(gateway, A, 4, others_call)


@pytest.mark.parametrize(
    "mute, streams",
    [
        (hang, False),
        (hang, True),
        (stream(HANG), True),
        (stream(b": keep-alive\n\n", HANG), True),
        (stream(b"\n", b" \r\n", HANG, content_type="application/json"), False),
    ],
    ids=["whole", "stream", "headers", "comments", "blank lines"],
)
async def test_a_mute_provider_loses_its_traffic_costs_nothing_and_recovers(
    start, two, provider, clock, gives_up, caplog, mute, streams
):
    gateway = await start(**two(teams=TEAMS))
    provider.otherwise = mute
    for _ in range(3):
        await gives_up(gateway, A, stream=streams)
    assert (await servers(gateway, A, stream=streams), await resting(gateway)) == ("q", ["p"])
    await gives_up(gateway, B, stream=streams)
    assert await servers(gateway, A, B, C) == "qqq"
    assert await gateway.metric("gateway_upstream_attempts_total", provider="p", outcome="unanswered") == 4
    usage = await gateway.usage(None)
    assert (usage["usd"], usage["estimated_usd"], usage["held_tokens"]) == (0.00088, 0, 0)

    provider.otherwise = answer()
    clock.advance(5)
    assert (await servers(gateway, C, A, B, stream=streams), await resting(gateway)) == ("ppp", [])
    assert [each for each in caplog.messages if each.startswith("the model")] == [
        "the model `m` at `p` is unhealthy (unanswered), so other targets go first",
        "the model `m` at `p` answers again",
    ]


async def test_a_models_only_target_is_seen_to_be_mute_too(gateway, provider, gives_up):
    provider.will(hang, hang, hang)
    for _ in range(3):
        await gives_up(gateway, A, model="wild-text-of-mine")
    assert (await resting(gateway), (await gateway.usage())["usd"]) == (["p"], 0)
    assert ((await gateway.call(model="wild-text-of-mine")).status, await resting(gateway)) == (200, [])


@pytest.mark.parametrize(
    "why",
    ["too soon", "others are answered", "it thinks long", "it has begun", "a whole reply has begun", "flex"],
)
async def test_hanging_up_on_a_healthy_provider_is_charged_and_moves_nobody(
    start, two, provider, gives_up, thinks, why
):
    gateway = await start(**two(teams=TEAMS))
    options = {
        "too soon": {"seconds": 1},
        "others are answered": {"meanwhile": lambda: servers(gateway, C)},
        "it has begun": {"stream": True},
        "flex": {"service_tier": "flex"},
    }.get(why, {})
    if why == "it thinks long":
        await thinks(gateway, C, 60)
    action = {
        "it has begun": stream(wire.events("chat")[0], HANG),
        "a whole reply has begun": stream(b"\n", b'{"id"', HANG, content_type="application/json"),
    }.get(why, hang)
    for key in (A, B) * 2:
        provider.will(action)
        before = (await gateway.usage(None))["estimated_usd"]
        await gives_up(gateway, key, **options)
        assert (await gateway.usage(None))["estimated_usd"] > before
    assert (await resting(gateway), await servers(gateway, C, A, B)) == ([], "ppp")


async def test_a_slow_answer_counts_for_ten_minutes_though_an_earlier_one_was_slower(
    start, two, provider, clock, gives_up, thinks
):
    gateway = await start(**two(teams=TEAMS))
    await thinks(gateway, C, 60)
    clock.advance(400)
    await thinks(gateway, C, 50)
    clock.advance(200)
    for key in (A, B) * 2:
        provider.will(hang)
        await gives_up(gateway, key)
    assert (await resting(gateway), await servers(gateway, C)) == ([], "p")

    clock.advance(460)
    for key in (A, B, A):
        provider.will(hang)
        await gives_up(gateway, key)
    assert await resting(gateway) == ["p"]


async def test_only_a_teams_own_slow_answers_keep_it_at_a_silent_target(
    start, two, provider, gives_up, thinks
):
    gateway = await start(**two())
    await thinks(gateway, A, 60)
    for key in (A, B) * 3:
        provider.will(hang)
        await gives_up(gateway, key)
    assert await servers(gateway, B, A) + await servers(gateway, B, stream=True) == "qpp"


async def test_a_team_that_cried_wolf_pays_for_a_while(gateway, provider, clock, gives_up):
    charged = []
    for pause in (0, 0, 600):
        clock.advance(pause)
        provider.will(hang)
        await gives_up(gateway, A)
        charged.append((await gateway.usage())["estimated_usd"])
        await gateway.call()
    assert 0 == charged[0] < charged[1] == charged[2]


@pytest.mark.parametrize(
    "change, kept",
    [({}, True), ({"limits": {"requests": "9/s"}}, True), ({"api_key": "new-key"}, False)],
)
async def test_a_reload_keeps_the_breaker_of_an_unchanged_target(
    start, two, write_config, provider, change, kept
):
    def config(**fields):
        made = two(**fields)
        made["models"]["wild-*"] = made["models"]["m"]
        return made

    gateway = await start(**config())
    provider.will(wait(600), wait(600))
    await servers(gateway, A)
    await servers(gateway, A, model="wild-1")
    for _ in range(2):
        write_config(**config(p=change))
        assert await gateway.app.reload()
    assert await resting(gateway) == ["p", "p"] * kept
    assert await servers(gateway, A) + await servers(gateway, A, model="wild-1") == ("qq" if kept else "pp")
    write_config(**two(p=change))
    assert await gateway.app.reload()
    assert await resting(gateway) == ["p"] * kept


async def test_a_reload_keeps_what_is_known_and_applies_new_settings(
    start, two, write_config, provider, gives_up, thinks
):
    gateway = await start(**two())
    await thinks(gateway, A, 60)
    provider.will(DOWN, hang, DOWN)
    await servers(gateway, A)
    write_config(**two(breaker={"failures": 2}))
    assert await gateway.app.reload()
    await gives_up(gateway, A)
    assert (await gateway.usage())["estimated_usd"] > 0
    assert await servers(gateway, A, A) == "qq"


async def test_one_teams_failures_spend_no_other_teams_retries(start, provider):
    gateway = await start(stack=[*NO_RETRY[:-1], {"retry": {"attempts": 20, "backoff": 0, "budget": 0}}])
    provider.will(*[DOWN] * 12)
    assert ((await gateway.call()).status, len(provider.seen)) == (500, 11)
    assert (await gateway.call(key=B)).status == 200
