"""Every released command, flag, config key and preset is still offered, as the command line shows them."""

import json
import re
import subprocess
from contextlib import redirect_stdout, suppress
from io import StringIO

import pytest

from gateway.cli import main
from tests.promises.surface import ENVIRONMENT, gone, released
from tests.support.gateway import SCALLION, config_for

pytestmark = pytest.mark.slow

UNUSED_URL = "http://127.0.0.1:1/v1"


@pytest.fixture(autouse=True)
def _plain_help(monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    monkeypatch.setenv("NO_COLOR", "1")


def printed_by(*arguments):
    with redirect_stdout(StringIO()) as output, suppress(SystemExit):
        main(list(arguments))
    return output.getvalue()


def arguments_of(*command):
    """Each flag with the number of values that it takes, each choice, and each positional argument."""
    text = printed_by(*command, "--help")
    name = " ".join(["scallion", *command])
    facts = {name} if text else set()
    position = 0
    for entry in re.findall(r"^  (\S.*?)(?:  |$)", text, re.MULTILINE):
        choices = re.findall(r"[\w-]+", "".join(re.findall(r"\{.*?\}", entry)))
        if not entry.startswith("-"):
            position += 1
            facts.add(f"{name} <argument {position}>")
            facts.update(f"{name} {choice}" for choice in choices)
            continue
        spellings = entry.split(", ")
        values = " VALUE" if " " in spellings[-1] else ""
        for spelling in spellings:
            flag = spelling.split()[0]
            facts.add(f"{name} {flag}{values}")
            facts.update(f"{name} {flag} {choice}" for choice in choices)
            if "..." in entry:
                facts.add(f"{name} {flag} VALUE VALUE")
    return facts


def command_line():
    facts = arguments_of()
    for command in re.findall(r"^    (\w+)", printed_by("--help"), re.MULTILINE):
        facts |= arguments_of(command)
    return facts


def keys_in(node, path, sections, inside=()):
    """The facts under one node of the schema. They don't depend on what its sections are called."""
    if "$ref" in node:
        name = node["$ref"].rpartition("/")[2]
        if name not in inside:
            yield from keys_in(sections[name], path, sections, (*inside, name))
        return
    for option in node.get("anyOf", ()):
        yield from keys_in(option, path, sections, inside)
    for value in [*node.get("enum", ()), *node.get("examples", ())]:
        yield f"{path} = {json.dumps(value)}"
    if "items" in node:
        yield f"{path} takes a list"
        yield from keys_in(node["items"], path, sections, inside)
    if "string" in node.get("type", ()) and "pattern" not in node:
        yield f"{path} takes a scalar"
    for key, child in node.get("properties", {}).items():
        yield f"{path}.{key}"
        if key not in node.get("required", ()):
            yield f"{path}.{key} is optional"
        yield from keys_in(child, f"{path}.{key}", sections, inside)
    for pattern in node.get("patternProperties", ()):
        yield f"{path}./{pattern}/"
    if isinstance(node.get("additionalProperties"), dict):
        yield from keys_in(node["additionalProperties"], f"{path}.*", sections, inside)


def config_keys():
    schema = json.loads(printed_by("schema"))
    return {fact.removeprefix(".") for fact in keys_in(schema, "", schema["$defs"])}


def test_commands_and_flags_are_kept():
    assert gone("commands", command_line()) == []


def test_config_keys_values_layers_and_presets_are_kept():
    assert gone("config", config_keys()) == []


@pytest.fixture
def check(tmp_path):
    """Runs `scallion check`, in a process of its own because it takes over the log."""

    def run(config, command="check", **variables):
        path = tmp_path / "scallion.yaml"
        path.write_text(json.dumps(config))
        arguments = [SCALLION, command, "--config", path]
        done = subprocess.run(arguments, env=ENVIRONMENT | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_presets_and_variables_are_accepted(check):
    prefix = "providers.*.preset = "
    presets = [
        json.loads(fact.removeprefix(prefix)) for fact in released("config") if fact.startswith(prefix)
    ]
    config = config_for(UNUSED_URL)
    for number, preset in enumerate([*presets, "azure_openai", "llamacpp", "OpenAI"]):
        config["providers"][f"p{number}"] = {
            "preset": preset,
            "base_url": "${UNSET:-" + UNUSED_URL + "}",
            "api_key": "${MADE_UP_KEY}",
        }
    assert "13 providers" in check(config, MADE_UP_KEY="made-up-key")


def test_the_layers_of_a_turn_keep_their_names(check):
    config = config_for(UNUSED_URL, agents={"helper": {"model": "m"}})
    assert "conclusion" in re.findall(r"[a-z]+", check(config, "explain"))
