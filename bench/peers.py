"""Installs and starts the other proxies. Each gets one core, a clean environment and a made-up key."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from shutil import which

import psutil

from bench import work
from bench.processes import CORES, kill
from tests.support.outside import TOOLS
from tests.support.servers import free_port

_FROM_PYPI = {
    "tensorzero": ["tensorzero==2026.6.0"],
    "litellm": ["litellm[proxy]==1.108.22"],
    "smg": ["smg==1.13.0"],
    "litellm-gateway": ["--no-deps", "litellm-proxy==1.114.1"],
}
_PORTKEY = TOOLS / "portkey/node_modules/@portkey-ai/gateway/build/start-server.js"
_NGINX = """
daemon off; master_process off; user root; pid nginx.pid; events { worker_connections 4096; }
http {
  access_log off; keepalive_requests 1000000; client_body_buffer_size 1m;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream provider { server %s; keepalive 512; keepalive_requests 1000000; }
  server {
    listen 127.0.0.1:%d backlog=1024;
    location / {
      proxy_pass %s://provider; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }
  }
}
"""
_TENSORZERO = """
[gateway]
disable_pseudonymous_usage_analytics = true
observability.enabled = false
[models.fast]
routing = ["p"]
[models.fast.providers.p]
type = "openai"
model_name = "model-1"
api_base = "%s/v1/"
api_key_location = "none"
"""
_RUN_TENSORZERO = """
import pathlib, signal, tensorzero
unused = dict.fromkeys(("clickhouse_url", "postgres_url", "valkey_url"))
gateway = tensorzero._start_http_gateway(config_file="tensorzero.toml", async_setup=False, **unused)
pathlib.Path("tensorzero.url").write_text(gateway.base_url + "\\n")
signal.pause()
"""
_MIN_CALLS_PER_ROUND = 8
_START_TIMEOUT_SECONDS = 120
_POLL_SECONDS = 0.1


@dataclass(eq=False)
class Proxy:
    """A running proxy, and how the work must be adapted to it."""

    name: str
    process: psutil.Process
    port: int
    exact: bool = True
    """Whether it passes a reply on byte for byte."""
    request_edits: dict = field(default_factory=dict)
    """The arguments of `work.edited` that make a request one that it takes."""
    share: float = 1
    """The part of a round's calls that it gets, so that a slow proxy doesn't take all day."""
    streams: bool = True
    """Whether it can pass a stream on."""
    keeps_up: bool = True
    """Whether it can take 200 streams at once, or 200 calls a second."""
    served: int = 0
    """How many calls it has been sent."""

    @asynccontextmanager
    async def awake(self):
        """Resumes it for the block. The others stay suspended, so that it has the core to itself."""
        self.process.resume()
        await asyncio.sleep(0.01)
        yield
        self.process.suspend()

    def version_of(self, job):
        """Returns the job with this proxy's form of the request, and its share of the calls."""
        share = self.share
        if job.is_streamed and self.keeps_up:
            # With fewer streams it would wake more often for each event, which is unfair to it.
            share = 1
        calls = max(round(job.calls * share), _MIN_CALLS_PER_ROUND)
        connections = min(job.connections, calls)
        request = work.edited(job.request, **self.request_edits)
        return replace(
            job, request=request, exact=self.exact, connections=connections, calls_each=calls // connections
        )


def install(*names):
    """Installs under .tools each of these proxies that is not there yet. nginx is the system's."""
    for name in names:
        folder = TOOLS / name
        if (folder / "installed").exists():
            continue
        if name == "portkey":
            options = ("--silent", "--ignore-scripts", "--prefix", folder)
            subprocess.run([_program("npm"), "install", *options, "@portkey-ai/gateway@1.15.2"], check=True)
        else:
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
            uv_install = [TOOLS / "uv/bin/uv", "pip", "install", "-q", "--python", folder]
            subprocess.run([*uv_install, *_FROM_PYPI[name]], check=True)
        (folder / "installed").touch()


async def start_for_messages(running, folder, upstream):
    """Starts the proxies that speak Messages, in front of a provider whose authority is in `ca.pem`."""
    spawn = partial(_spawn, running, folder, SSL_CERT_FILE=str(folder / "ca.pem"))
    peers = [
        _start_smg(spawn, folder, upstream),
        _start_litellm_gateway(spawn, folder, upstream),
        _start_nginx(spawn, folder, upstream),
    ]
    for peer in peers:
        await _wait_for(partial(_is_listening, peer.port), peer.name, peer.process, folder)
    return peers


async def start(running, folder, upstream):
    """Starts each proxy in front of the provider at `upstream`, and returns them once they all listen."""
    spawn = partial(_spawn, running, folder)
    peers = [
        _start_nginx(spawn, folder, upstream),
        await _start_tensorzero(spawn, folder, upstream),
        _start_portkey(spawn, upstream),
        _start_litellm(spawn, folder, upstream),
    ]
    for peer in peers:
        await _wait_for(partial(_is_listening, peer.port), peer.name, peer.process, folder)
    return peers


def _start_nginx(spawn, folder, upstream):
    port = free_port()
    scheme, address = upstream.split("://")
    (folder / "nginx.conf").write_text(_NGINX % (address, port, scheme))
    process = spawn(_program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr")
    return Proxy("nginx", process, port)


async def _start_tensorzero(spawn, folder, upstream):
    """TensorZero picks its own port, so this waits for the file in which its script writes it."""
    (folder / "tensorzero.toml").write_text(_TENSORZERO % upstream)
    url_file = folder / "tensorzero.url"
    url_file.touch()

    async def written_port():
        found = re.search(r":(\d+).*\n", url_file.read_text())
        return int(found[1]) if found else None

    def rename_model(body):
        return body.replace(b'"fast"', b'"tensorzero::model_name::fast"', 1)

    process = spawn(TOOLS / "tensorzero/bin/python", "-c", _RUN_TENSORZERO)
    port = await _wait_for(written_port, "TensorZero", process, folder)
    edits = {"path": "/openai/v1/chat/completions", "edit": rename_model}
    return Proxy("TensorZero", process, port, exact=False, request_edits=edits, share=0.3)


def _start_portkey(spawn, upstream):
    port = free_port()
    process = spawn(_program("node"), _PORTKEY, f"--port={port}", "--headless")
    edits = {"headers": f"x-portkey-provider: openai\r\nx-portkey-custom-host: {upstream}/v1\r\n"}
    # On Node 20 it answers each stream with a 500.
    return Proxy("Portkey", process, port, exact=False, request_edits=edits, share=0.15, streams=False)


def _start_litellm(spawn, folder, upstream):
    port = free_port()
    model = {"model": "openai/model-1", "api_base": f"{upstream}/v1", "api_key": "sk-made-up"}
    config = {"model_list": [{"model_name": "fast", "litellm_params": model}]}
    (folder / "litellm.yaml").write_text(json.dumps(config))
    options = ("--config", "litellm.yaml", "--host", "127.0.0.1", "--port", port)
    environment = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": work.KEY}
    process = spawn(TOOLS / "litellm/bin/litellm", *options, **environment)
    return Proxy("LiteLLM", process, port, exact=False, share=0.03, keeps_up=False)


def _start_smg(spawn, folder, upstream):
    port = free_port()
    listeners = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    backend = f"--backend anthropic --worker-urls {upstream} --disable-health-check --log-level error"
    options = [*listeners.split(), *backend.split(), "--ca-cert-paths", folder / "ca.pem"]
    return Proxy("SMG", spawn(TOOLS / "smg/bin/smg", "launch", *options), port, exact=False)


def _start_litellm_gateway(spawn, folder, upstream):
    port = free_port()
    model = {"model": f"anthropic/{work.CLAUDE}", "api_base": upstream, "api_key": "sk-made-up"}
    config = {
        "model_list": [{"model_name": work.CLAUDE, "litellm_params": model}],
        "general_settings": {"master_key": work.KEY},
    }
    (folder / "litellm-gateway.yaml").write_text(json.dumps(config))
    environment = {"LITELLM_CONFIG": "litellm-gateway.yaml", "HOST": "127.0.0.1", "PORT": str(port)}
    process = spawn(TOOLS / "litellm-gateway/bin/litellm-gateway", **environment)
    return Proxy("LiteLLM's Rust", process, port, exact=False)


def _spawn(running, folder, program, *arguments, **environment):
    """Starts a program on the measured core, with its stderr in a `.err` file in `folder`."""
    errors = running.enter_context((folder / f"{Path(program).name}.err").open("ab"))
    process = subprocess.Popen(
        [str(word) for word in (program, *arguments)],
        cwd=folder,
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=errors,
        preexec_fn=lambda: os.sched_setaffinity(0, {CORES[-1]}),
    )
    running.callback(process.wait)
    running.callback(kill, process)
    return psutil.Process(process.pid)


async def _wait_for(probe, name, process, folder):
    """Returns the first true result of `probe`. Exits if the process ends first, or takes too long."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while time.monotonic() < deadline and process.status() != psutil.STATUS_ZOMBIE:
        result = await probe()
        if result:
            return result
        await asyncio.sleep(_POLL_SECONDS)
    last_errors = [path.read_text()[-500:] for path in folder.glob("*.err")]
    raise SystemExit(f"{name} did not start: {last_errors}")


async def _is_listening(port):
    try:
        _, writer = await asyncio.open_connection("127.0.0.1", port)
    except OSError:
        return False
    writer.close()
    return True


def _program(name):
    path = which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if path is None:
        raise SystemExit(f"the benchmark needs {name}")
    return path
