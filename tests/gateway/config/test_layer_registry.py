"""One entry in the registry is all that a layer needs: it is parsed, checked, shown in the schema and run."""

import pkgutil

import jsonschema
import pytest

from gateway.config import ConfigError, layers, load
from gateway.config.fields import Count, Section
from gateway.config.json_schema import json_schema
from gateway.config.layers import LAYERS
from gateway.config.layers.spec import LayerScope, LayerSpec
from tests.support.gateway import OTHER_KEY, config_for


class StampOptions(Section, kw_only=True):
    copies: Count = 1
    token: str = ""


def build_stamp(options, context):
    if options.copies == 7:
        raise ValueError("seven is unlucky")

    async def stamp(ctx, next):
        reply = await next(ctx)
        reply.headers["x-stamp"] = f"{options.copies} for the {context.scope}"
        return reply

    return stamp


def check_stamp(options, context):
    if options.copies > 9:
        context.error("copies", "must be at most 9")


@pytest.fixture
def stamp(monkeypatch):
    spec = LayerSpec(
        options=StampOptions,
        build=build_stamp,
        scopes={LayerScope.TEAM},
        once=True,
        check=check_stamp,
        secrets=lambda options: [options.token],
    )
    monkeypatch.setitem(LAYERS, "stamp", spec)


def test_every_module_in_the_folder_is_registered():
    modules = {module.name for module in pkgutil.iter_modules(layers.__path__)}
    assert modules - {"spec"} == set(LAYERS)


async def test_a_new_layer_runs_with_its_options(stamp, start):
    gateway = await start(team={"stack": [{"stamp": {"copies": 2}}]})
    assert (await gateway.call()).headers["x-stamp"] == "2 for the team"
    assert "x-stamp" not in (await gateway.call(key=OTHER_KEY)).headers


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"team": {"stack": [{"stamp": {"copys": 2}}]}}, "did you mean `copies`"),
        ({"team": {"stack": [{"stamp": {"copies": 10}}]}}, r"stack\[0\].stamp.copies: must be at most 9"),
        ({"team": {"stack": [{"stamp": {"copies": 7}}]}}, "`stamp` can't be made: seven is unlucky"),
        ({"team": {"stack": ["stamp", "stamp"]}}, r"stack\[1\]: `stamp` is listed twice"),
        ({"stack": ["stamp"]}, "`stamp` can't run here"),
        ({"tool_stack": ["stamp"]}, "`stamp` can't run here"),
    ],
)
async def test_a_new_layer_is_checked(stamp, start, config, error):
    with pytest.raises(ConfigError, match=error):
        await start(**config)


def test_a_new_layers_secrets_are_known(stamp, write_config):
    path = write_config(team={"stack": [{"stamp": {"token": "made-up-token"}}]})
    assert "made-up-token" in load(path, {}).secrets()


def test_a_new_layer_is_in_the_json_schema(stamp):
    validator = jsonschema.Draft202012Validator(json_schema())
    assert validator.is_valid(config_for("http://p", team={"stack": [{"stamp": {"copies": 2}}]}))
    assert not validator.is_valid(config_for("http://p", team={"stack": [{"stamp": {"copys": 2}}]}))


def test_a_layer_that_the_org_brings_to_tool_calls_is_only_a_warning_there(write_config):
    (warning,) = load(write_config(tool_stack=["metrics"]), {}).errors.warnings
    assert "tool_stack[0]: needs no listing here" in warning
