"""`scallion` as a process."""

import asyncio
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import wire
from tests.support.gateway import KEY, PROVIDER_KEY, SCALLION, served, until
from tests.support.outside import require
from tests.support.provider import HANG, stream

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
ANY_PORTS = ("--port", "0", "--admin-port", "0")


def scallion(*arguments, cwd=None):
    return subprocess.run(
        [SCALLION, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, env={}, timeout=60
    )


async def test_the_demo_serves_every_sdk_and_its_printed_commands_work(tmp_path):
    async with served("demo", *ANY_PORTS, cwd=tmp_path) as demo:
        tour = (await demo.process.stdout.readuntil(b"Or point an agent")).decode()
        for dialect in wire.DIALECTS:
            for streamed in (False, True):
                assert "demo model" in await demo.sdk_text(dialect, stream=streamed, key="demo-search-key")
        require(shutil.which("curl"), "curl")
        script = "\n".join(line for line in tour.splitlines() if line.startswith("  "))
        said = subprocess.run(
            ["sh", "-c", script], capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"}
        ).stdout
    outcomes = [json.loads(line).get("error", {}).get("code") for line in said.splitlines()[:9]]
    assert outcomes[:5] == [None, None, None, None, "rate_limit_exceeded"]
    assert (outcomes[5], outcomes[8]) == (None, "insufficient_quota")
    assert 'gateway_refusals_total{reason="insufficient_quota",team="interns"}' in said
    assert list(tmp_path.iterdir()) == []


def test_init_writes_a_private_valid_config_with_fresh_keys_once(tmp_path):
    assert [scallion("init", cwd=tmp_path).returncode for _ in range(2)] == [0, 2]
    assert scallion("init", "--config", tmp_path / "other.yaml").returncode == 0
    keys = [key for path in tmp_path.iterdir() for key in re.findall(r"sk-\S{48,}", path.read_text())]
    assert len(set(keys)) == 4
    assert (tmp_path / "scallion.yaml").stat().st_mode & 0o077 == 0
    checked = scallion("check", cwd=tmp_path)
    assert (checked.returncode, checked.stdout) == (
        0,
        "scallion.yaml is valid: 2 providers, 3 models, 1 team, 1 key.\n",
    )
    assert not (tmp_path / "scallion.db").exists()


@pytest.mark.parametrize("command", ["check", "serve", "explain"])
def test_a_bad_or_missing_config_exits_2(write_config, tmp_path, command):
    for path, cause in (
        (write_config(drain="soon"), "drain: expected a duration"),
        (tmp_path / "no", "can't be read"),
    ):
        ran = scallion(command, "--config", path)
        assert (ran.returncode, cause in ran.stderr, ran.stderr.count("\n")) == (2, True, 1)


def test_explain_prints_each_stack_and_its_source(write_config):
    said = scallion("explain", "--config", write_config(team={"stack": ["timeout"]})).stdout
    assert "outermost first: metrics, rate_limit, budget, retry, timeout\n" in said
    assert "# Team a, outermost first: metrics, timeout, rate_limit, budget, retry, timeout\n" in said
    assert (said.count("async def chain(ctx):"), KEY in said) == (2, False)
    compile(said, "explained", "exec")


@pytest.mark.parametrize(
    ("command", "unneeded"),
    [
        ("schema", ["aiohttp", "uvloop", "gateway.runtime"]),
        ("keys", ["uvloop", "gateway.runtime"]),
        ("check", ["gateway.cli.demo.server", "gateway.runtime.workers"]),
    ],
)
def test_a_command_imports_only_what_it_needs(write_config, command, unneeded):
    script = "import sys; from gateway.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    flags = [] if command == "schema" else ["--config", write_config()]
    ran = subprocess.run(
        [sys.executable, "-c", script, command, *flags], capture_output=True, text=True, env={}, check=True
    )
    imported = ran.stdout.splitlines()[-1].split()
    assert "gateway.cli" in imported
    assert [module for module in unneeded if module in imported] == []


async def test_a_store_or_a_port_in_use_is_refused(write_config):
    async with served("serve", "--config", write_config()) as first:
        ran = scallion("serve", "--config", write_config())
        assert (ran.returncode, "in use by another process" in ran.stderr) == (1, True)
        address = first.url.removeprefix("http://")
        ran = scallion("serve", "--config", write_config(store="sqlite:///data/other.db", listen=address))
        assert (ran.returncode, ran.stderr) == (
            1,
            f"scallion: can't listen on {address}: Address already in use\n",
        )
        assert (await first.call()).status == 200


async def test_sigterm_lets_a_stream_end_whole_and_charges_it(write_config, provider):
    go_on, (first, *others) = asyncio.Event(), wire.events("messages")
    provider.will(stream(first, go_on, *others))
    async with served("serve", "--config", write_config()) as gateway:

        async def not_ready():
            return (await gateway.send(f"{gateway.admin_url}/readyz")).status == 503

        async with gateway.open("/v1/messages", wire.request("messages", stream=True)) as response:
            gateway.process.send_signal(signal.SIGHUP)
            gateway.process.terminate()
            await until(not_ready)
            go_on.set()
            assert await response.read() == b"".join([first, *others])
        logged, said = await gateway.process.communicate()
        assert (gateway.process.returncode, json.loads(logged)["usd"], b"Traceback" in said) == (
            0,
            0.00022,
            False,
        )
    async with served("serve", "--config", write_config()) as gateway:
        assert (await gateway.usage())["usd"] == 0.00022


async def test_drain_has_a_deadline(write_config, provider):
    provider.will(stream(wire.events("chat")[0], HANG))
    async with (
        served("serve", "--config", write_config(drain="0s")) as gateway,
        gateway.open("/v1/chat/completions", wire.request("chat", stream=True)),
    ):
        gateway.process.terminate()
        logged, _ = await gateway.process.communicate()
    assert (gateway.process.returncode, json.loads(logged)["outcome"]) == (0, "cancelled")


async def test_a_log_that_nobody_reads_stalls_neither_calls_nor_the_exit(write_config):
    async with served("serve", "--config", write_config()) as gateway:
        gateway.process.stdout._transport.pause_reading()
        assert await gateway.statuses(1500) == [200] * 1500
        gateway.process.terminate()
        await until(lambda: gateway.process.returncode == 0)
        gateway.process.stdout._transport.resume_reading()


async def test_a_layers_crash_is_logged_without_the_providers_key(write_config, tmp_path):
    (tmp_path / "crash.py").write_text(
        f"async def layer(ctx, next):\n    raise ValueError('bad {PROVIDER_KEY}')"
    )
    async with served("serve", "--config", write_config(stack=["crash:layer"])) as gateway:
        assert (await gateway.call()).status == 500
        assert PROVIDER_KEY.encode() not in await gateway.process.stderr.readuntil(
            b"ValueError: bad [redacted]"
        )


@pytest.mark.timeout(300)
@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_installed_outside_the_checkout_the_demo_serves(tmp_path, source):
    uv = require(shutil.which("uv", path=ROOT / ".tools/uv/bin") or shutil.which("uv"), "uv")

    def run(*command, cwd=tmp_path):
        subprocess.run(command, check=True, cwd=cwd, capture_output=True)

    if source == "wheel":
        run(uv, "build", "--out-dir", tmp_path, ROOT)
        package = next(tmp_path.glob("*.whl"))
    else:
        require(shutil.which("git") and (ROOT / ".git").exists(), "git and a clone")
        package = f"git+{ROOT.as_uri()}"
    run(uv, "venv", "--python", sys.executable, "env")
    run(uv, "pip", "install", "--python", "env", package)
    async with served("demo", *ANY_PORTS, command=tmp_path / "env/bin/scallion", cwd=tmp_path) as demo:
        assert "demo model" in await demo.sdk_text("chat", stream=True, key="demo-search-key")
