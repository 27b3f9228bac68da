"""Where a model's price comes from, and what happens when it has none."""

import asyncio
import json
import subprocess
import sys

import pytest

from gateway.cli import main
from gateway.config import ConfigError, load
from gateway.config.starter import starter_config
from gateway.runtime.gateway import Gateway
from tests.support import wire
from tests.support.bills import BUDGET, charged, chat_tokens, tokens
from tests.support.gateway import OTHER_KEY, model, served
from tests.support.provider import reply

OPUS = "claude-opus-5-5"
BEDROCK_SONNET = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"


def warnings_of(gateway):
    return "\n".join(gateway.app.current.loaded.errors.warnings)


def target(name, **more):
    return {"provider": "p", "model": name, **more}


@pytest.fixture
def rates(write_config, capsys):
    """The rows that `scallion price` prints, as {(tier, prompt, rate): (usd, source)}."""

    def run(name, **config):
        assert main(["price", name, "--config", str(write_config(**config))]) == 0
        lines = [
            [cell.strip() for cell in line.split("  ") if cell]
            for line in capsys.readouterr().out.split("\n")
        ]
        return {tuple(cells[:3]): tuple(cells[3:]) for cells in lines if len(cells) == 5}

    return run


async def test_a_configured_price_keeps_the_catalogues_ratios_and_tiers(start, provider):
    models = {
        "m": model(OPUS, {"input": 4, "output": 20}),
        "half": model("gpt-6.3-astra", {"input": 4, "output": 10}),
        "new": model("claude-opus-9", {"input": 8, "output": 20}),
    }
    gateway = await start(models=models)
    cached = {"usage": tokens(0, 100, cache_read_input_tokens=100_000)}
    assert await charged(gateway, provider, "messages", cached) == 0.022
    assert await charged(gateway, provider, "messages", cached, model="new") == 0.042
    assert (
        await charged(gateway, provider, "messages", {"usage": tokens(100_000, 1000)}, speed="fast") == 0.84
    )
    long = {"usage": tokens(300_000, 1000), "service_tier": "priority"}
    assert await charged(gateway, provider, "responses", long, model="half") == 4.83
    assert (await gateway.usage())["estimated_usd"] == 0


async def test_a_price_states_tiers_long_context_audio_fees_and_dates(start, provider, clock):
    price = {
        "input": 1,
        "output": 2,
        "cache_read": 0.1,
        "audio_input": 10,
        "image_output": 30,
        "request": 1,
        "above": {"100k": {"input": 3, "output": 4}},
        "tiers": {"flex": {"input": 0.5, "output": 1}, "fast": {"input": 2, "above": {"200k": {"input": 9}}}},
        "schedule": [{"since": "2031-01-01", "input": 5, "output": 5}],
    }
    gateway = await start(models={"m": model(price=price)})

    async def cost(prompt, output, tier=None, **more):
        fields = {"usage": chat_tokens(prompt, output, **more), "service_tier": tier}
        return await charged(gateway, provider, "chat", fields)

    assert await cost(100_000, 1000) == 0.103
    assert await cost(200_000, 1000) == 0.605
    assert await cost(200_000, 0, prompt_tokens_details={"cached_tokens": 200_000}) == 0.061
    assert await cost(1000, 0, prompt_tokens_details={"audio_tokens": 1000}) == 0.011
    assert await cost(1000, 1000, completion_tokens_details={"image_tokens": 1000}) == 0.032
    assert await cost(1000, 1000, "flex") == 0.0025
    assert await cost(200_000, 0, "flex") == 0.301
    assert await cost(1_000_000, 0, "fast") == 9.001
    clock.advance(366 * 86_400)
    assert await cost(1000, 1000) == 0.01


@pytest.mark.parametrize(
    ("more", "status", "said"),
    [
        ({"input": 0.000004}, 0, "price.input: looks like the rate for one token"),
        ({"tiers": {"Fast": {"input": 9}}}, 2, "tiers.Fast: providers write their tiers in lower case"),
        ({"tiers": {"standard": {"input": 9}}}, 2, "tiers.standard: is the usual tier"),
        ({"schedule": [{"hours": "0:00-24:00", "input": 1, "output": 1}]}, 2, "for the whole day"),
        ({"schedule": [{"hours": "9:00-24:00", "input": 1, "output": 1}]}, 0, "is valid"),
    ],
)
def test_check_catches_a_price_that_would_not_do_what_was_meant(write_config, capsys, more, status, said):
    path = write_config(models={"m": model(price={"input": 4, "output": 20} | more)})
    assert main(["check", "--config", str(path)]) == status
    assert said in "".join(capsys.readouterr())


async def test_a_wildcards_price_keeps_the_ratios_and_says_what_it_hides(start, provider):
    gateway = await start(models={"claude-*": model(price={"input": 3, "output": 15}), "wild-*": model()})
    cached = {"usage": tokens(0, 0, cache_read_input_tokens=1_000_000)}
    assert await charged(gateway, provider, "messages", cached, model=OPUS) == 0.15
    assert "models.claude-*.price: hides the known prices" in warnings_of(gateway)
    assert "wild-*" not in warnings_of(gateway)


async def test_a_deployment_takes_its_aliass_price_and_keeps_its_traffic(start, provider):
    targets = [target("prod-gpt4o-eu"), target("gpt-4o", weight=0)]
    gateway = await start(models={"gpt-4o": {"targets": targets}}, team=BUDGET)
    assert await charged(gateway, provider, "chat", {"usage": chat_tokens(1000, 0)}, model="gpt-4o") == 0.0025
    assert (provider.seen[0].json["model"], warnings_of(gateway)) == ("prod-gpt4o-eu", "")


async def test_an_unpriced_first_choice_is_named_and_refused_rather_than_passed_over(start, provider):
    gateway = await start(
        models={"m": {"targets": [target("prod-eu"), target("gpt-4o", weight=0)]}}, team=BUDGET
    )
    assert "models.m.targets[0]: `prod-eu` at `p` has no known price" in warnings_of(gateway)
    assert "refuses the model rather than skip it" in warnings_of(gateway)
    assert (await gateway.call()).code == "model_not_priced"
    await gateway.call(key=OTHER_KEY)
    assert [seen.json["model"] for seen in provider.seen] == ["prod-eu"]


async def test_a_standby_with_a_bedrock_id_is_priced_and_tried(start, provider):
    gateway = await start(
        models={"m": {"targets": [target(OPUS), target(BEDROCK_SONNET, weight=0)]}}, team=BUDGET
    )
    provider.will(reply(status=503))
    assert await charged(gateway, provider, "messages", {"usage": tokens(1000, 0)}) == 0.0033


async def test_a_standby_that_a_wildcard_leaves_unpriced_is_logged(start, provider, caplog):
    targets = [{"provider": "p", "price": {"input": 1, "output": 1}}, {"provider": "q", "weight": 0}]
    one = {"base_url": provider.url, "dialects": ["chat"]}
    gateway = await start(providers={"p": one, "q": one}, models={"own-*": {"targets": targets}})
    for name in ("own-a", "own-b"):
        gateway.app.current.router.targets(name, "chat")
    assert caplog.text.count("`own-*` has no price at `q`") == 1


@pytest.mark.parametrize(
    ("url", "name", "usd"),
    [
        ("https://api.openai.com/v1", "gpt-6.3-astra", "8"),
        ("https://eu.api.openai.com/v1", "gpt-6.3-astra", "8.8"),
        ("https://eu.api.openai.com/v1", "gpt-4o", "2.5"),
        ("https://bedrock-mantle.us-east-1.api.aws/v1", "anthropic.claude-opus-5-5", "4.4"),
        ("https://bedrock-mantle.us-east-1.api.aws/v1", "openai.gpt-oss-120b", "0.15"),
        ("https://bedrock-runtime.us-east-1.amazonaws.com/v1", "global.anthropic.claude-opus-9", "4"),
        ("https://bedrock-runtime.us-east-1.amazonaws.com/v1", "us.anthropic.claude-opus-9-v1:0", "4.4"),
        ("https://api.anthropic.com/v1", "claude-haiku-6-20270101", "0.1"),
        ("https://api.openai.com/v1", "gpt-6.4-nova", "8"),
        ("https://api.openai.com/v1", "gpt-4o-2027-01-01", "2.5"),
        ("https://api.openai.com/v1", "gpt-5.2-pro-2027-01-01", "21"),
    ],
)
def test_the_rates_follow_the_host_and_the_family(rates, url, name, usd):
    found = rates(name, base_url=url, models={"*": model(price=None)}, unpriced="nearest")
    assert found["standard", "any", "input"][0] == usd


@pytest.mark.parametrize(
    ("url", "name", "usd"),
    [
        ("https://generativelanguage.googleapis.com/v1beta/openai", "models/gemini-2.0-flash", "0.1"),
        ("https://us-east5-aiplatform.googleapis.com/v1", "google/gemini-2.0-flash", "0.1"),
        ("https://router.example/v1", "anthropic/claude-3-haiku", "0.25"),
        ("https://api.anthropic.com/v1", "claude-opus-5-5[1m]", "4"),
        ("https://openrouter.ai/api/v1", "openai/gpt-4o:online", "2.5"),
    ],
)
def test_a_known_model_is_priced_however_its_host_spells_it(rates, url, name, usd):
    assert rates(name, base_url=url, models={"*": model(price=None)})["standard", "any", "input"][0] == usd


def test_a_new_model_under_an_alias_of_another_family_goes_by_its_own(rates):
    models = {"claude-haiku-4-5": model("claude-opus-9", None), "gpt-4.1": model("gpt-41", None)}
    found = [rates(name, models=models, unpriced="nearest")["standard", "any", "input"][0] for name in models]
    assert found == ["4", "2"]


async def test_an_alias_doesnt_lend_its_price_to_what_is_plainly_another_model(start, provider):
    gateway = await start(models={"claude-haiku-4-5": model("claude-opus-9", None)})
    assert "`claude-opus-9` at `p` has no known price" in warnings_of(gateway)
    gateway = await start(models={"claude-opus-4-1": model("claude-opus-9", None)}, unpriced="nearest")
    usage = {"usage": tokens(1000, 0)}
    assert await charged(gateway, provider, "messages", usage, model="claude-opus-4-1") == 0.004
    assert (await gateway.usage())["estimated_usd"] == 0.004


def test_the_command_says_where_each_rate_came_from(rates, write_config, capsys):
    found = rates("m", models={"m": model(OPUS, {"input": 2, "output": 20})})
    ratio = f"the ratio in the bundled catalogue (anthropic: {OPUS})"
    assert found["standard", "any", "input"] == ("2", "the config")
    assert found["standard", "any", "cache_read"] == ("0.1", ratio)
    assert found["fast", "any", "output"] == ("40", ratio)
    path = str(write_config(models={"m": model(price=None)}))
    assert [main(["price", name, "--config", path]) for name in ("m", "other")] == [1, 2]
    assert "It has no price" in capsys.readouterr().out


async def test_a_new_model_is_charged_by_estimate_as_the_newest_of_its_family(start, provider, caplog):
    models = {"*": model(price=None), "claude-sonnet-9": model(price=None)}
    with pytest.raises(ConfigError, match="has no known price"):
        await start(models=models, team=BUDGET)
    gateway = await start(models=models, team=BUDGET, unpriced="nearest")
    assert "charged by estimate as `claude-sonnet-5-5`" in warnings_of(gateway)
    for _ in range(2):
        usage = {"usage": tokens(100_000, 1000)}
        assert await charged(gateway, provider, "messages", usage, model="claude-opus-9") == 0.42
    await gateway.call("messages", model=OPUS)
    assert (await gateway.usage())["estimated_usd"] == 0.84
    assert caplog.text.count("'claude-opus-9' has no known price") == 1
    labels = {"model": "claude-opus-9", "priced_as": OPUS}
    assert await gateway.metric("gateway_estimated_price_requests_total", **labels) == 2
    assert (await gateway.call(model="mystery-2")).code == "model_not_priced"


def test_the_starter_config_prices_claude_codes_default_models(tmp_path):
    path = tmp_path / "scallion.yaml"
    path.write_text(starter_config())
    router = Gateway(load(path, {})).current.router
    assert all(
        router.targets(name, "messages").price("") for name in ("claude-opus-5-6", "claude-sonnet-5-6")
    )


def catalogue_of(**entry):
    models = [{"id": "claude-opus-9", "match": {"equals": "claude-opus-9"}, **entry}]
    return json.dumps([{"id": "anthropic", "name": "A", "api_pattern": "https://a", "models": models}])


async def test_a_newer_catalogue_is_laid_over_the_bundled_one(start, provider, tmp_path):
    (tmp_path / "prices.json").write_text(catalogue_of(prices={"input_mtok": 7.1, "output_mtok": 9}))
    gateway = await start(models={"*": model(price=None)}, team=BUDGET, catalogue="prices.json")
    usage = {"usage": wire.usage("chat", wire.Counts(1000, 0))}
    assert await charged(gateway, provider, "chat", usage, model="claude-opus-9") == 0.0071
    assert await charged(gateway, provider, "chat", usage, model=OPUS) == 0.004


async def test_a_catalogue_may_have_steps_dates_tiers_and_units(start, provider, tmp_path):
    stepped = {"input_mtok": {"base": 1, "tiers": [{"start": 2000, "price": 3}]}, "output_mtok": 1}
    text = catalogue_of(
        prices=[
            {"prices": {"input_mtok": 9}},
            {"constraint": {"start_date": "2020-01-01"}, "prices": stepped},
        ],
        price_variants=[{"when": {"service_tier": "flex"}, "prices": {"input_mtok": 0.5}}],
    )
    (tmp_path / "prices.json").write_text(json.dumps({"units": {}, "providers": json.loads(text)}))
    gateway = await start(models={"*": model(price=None)}, catalogue="prices.json")
    for prompt, tier, usd in ((1000, None, 0.001), (3000, None, 0.009), (1000, "flex", 0.0005)):
        fields = {"usage": chat_tokens(prompt, 0), "service_tier": tier}
        assert await charged(gateway, provider, "chat", fields, model="claude-opus-9") == usd


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("PRIVATE", "not JSON, from line 1, column 1"),
        ('{"PRIVATE": 1}', "not a catalogue"),
        ("[]", "no model in it has `input_mtok`"),
        (catalogue_of(prices={"input": 1}), "no model in it has `input_mtok`"),
        (catalogue_of(prices={"input_mtok": -1}), "negative"),
        (catalogue_of(prices={"input_mtok": float("nan")}), "not a plain number"),
        (catalogue_of(prices={"input_mtok": "PRIVATE"}), "not a plain number"),
        (catalogue_of(match={"regex": "("}), "no regular expression"),
        (catalogue_of(match={"PRIVATE": "a"}), "`[0].models[0].match` is wrong"),
        ('[{"id": "PRIVATE"}]', "`[0].name` is missing"),
    ],
)
async def test_a_bad_catalogue_is_an_error_of_the_config(start, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "prices.json").write_text(text)
    with pytest.raises(ConfigError, match="catalogue: can't be used") as raised:
        await start(catalogue="prices.json")
    said = str(raised.value).partition("can't be used")[2]
    assert cause in said
    assert "PRIVATE" not in said


async def test_an_address_is_not_taken_for_a_catalogue(start):
    with pytest.raises(ConfigError, match="download the file"):
        await start(catalogue="https://prices.example/v1/prices")


@pytest.mark.slow
async def test_a_replaced_catalogue_is_loaded_unless_it_is_bad(write_config, provider, tmp_path):
    prices = tmp_path / "prices.json"
    prices.write_text(catalogue_of(prices={"input_mtok": 7}))
    path = write_config(models={"m": model("claude-opus-9", None)}, catalogue="prices.json")
    async with served("serve", "--config", path) as gateway:
        for text, said in ((catalogue_of(prices={"input_mtok": 5}), b"is reloaded"), ("[", b"is refused")):
            assert (await gateway.call()).status == 200
            prices.write_text(text)
            await asyncio.wait_for(gateway.process.stderr.readuntil(said), 20)
            assert await charged(gateway, provider, "chat", {"usage": chat_tokens(1000, 0)}) == 0.005


@pytest.mark.slow
def test_free_servers_of_ones_own_need_no_catalogue(write_config):
    script = (
        "import sys; from gateway.cli import main; print(main(sys.argv[1:]), 'genai_prices' in sys.modules)"
    )
    free = {"input": 0, "output": 0}
    path = write_config(models={"m": model(price=free), "*": model(price=free)}, provider={"preset": "vllm"})
    ran = subprocess.run([sys.executable, "-c", script, "check", "-c", path], capture_output=True, env={})
    assert ran.stdout.split()[-2:] == [b"0", b"False"]


def test_the_command_explains_a_mistyped_name(write_config, capsys):
    path = str(write_config(models={"claude-*": model(price=None), "house-model": model()}))
    assert main(["price", f" {OPUS} ", "--config", path]) == 0
    for name, said in (("claude-*", "is a pattern"), (OPUS.title(), OPUS), ("house-modle", "house-model")):
        assert main(["price", name, "--config", path]) == 2
        assert said in capsys.readouterr().err
