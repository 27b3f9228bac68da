"""The Python in docs/layers.md runs, and does what the page says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from middleware import Answer, ModelCall, Refusal, Request, Stack
from middleware.testing import Lint, ScriptedModel

EXAMPLES = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/layers.md").read_text(), re.DOTALL
)


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_examples_of_layers_run(code, tmp_path):
    ran = subprocess.run(
        [sys.executable, "-W", "error", "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert (ran.returncode, ran.stderr) == (0, "")


async def test_the_recipes_do_what_they_say(capsys):
    recipes = {}
    exec(next(code for code in EXAMPLES if "class Gate" in code), recipes)
    stack = Stack().use(Lint()).use(recipes["ask_twice"])
    for name in ("Gate", "CountEvents", "Report"):
        stack.use(recipes[name]())
    chain = stack.run(ScriptedModel("one two three"))
    assert await chain(ModelCall(stream=True)) == Answer("one two three")
    assert capsys.readouterr().out == "3\n"
    assert await chain(ModelCall(headers={"x-ping": "1"})) == Answer("pong")
    with pytest.raises(Refusal, match="Interns"):
        await chain(ModelCall(team="interns", request=Request(b'{"tools": []}')))
