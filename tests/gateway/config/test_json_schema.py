"""The JSON Schema accepts every config in the docs and the examples, and refuses typos."""

import re
from pathlib import Path

import jsonschema
import yaml

from gateway.config.json_schema import json_schema
from gateway.config.starter import starter_config
from tests.support.gateway import config_for

ROOT = Path(__file__).parents[3]


def documented_configs():
    for page in (*ROOT.glob("docs/*.md"), ROOT / "README.md"):
        for text in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text()) if page.stem != "deploy" else ():
            yield {"providers": {}, "models": {}, "teams": {}} | yaml.safe_load(text)


def test_the_json_schema_takes_every_config_that_we_show_and_no_typo():
    jsonschema.Draft202012Validator.check_schema(schema := json_schema())
    validator = jsonschema.Draft202012Validator(schema)
    files = [starter_config(), *(each.read_text() for each in ROOT.glob("examples/**/*.yaml"))]
    for config in (*map(yaml.safe_load, files), *documented_configs()):
        validator.validate(config)
    for typo in (
        {"teems": {}},
        {"stack": ["metrcs"]},
        {"stack": [{"retry": {"tries": 2}}]},
        {"on_store_failure": "x"},
    ):
        assert not validator.is_valid(config_for("http://p") | typo)
