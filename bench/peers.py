"""Installs and starts the other proxies. Each gets one core, a clean environment and a made-up key."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from shutil import which

import psutil

from bench import work
from bench.processes import CORES, kill
from tests.support.outside import TOOLS
from tests.support.servers import free_port

_FROM_PYPI = {"tensorzero": "tensorzero==2026.6.0", "litellm": "litellm[proxy]==1.108.22"}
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
      proxy_pass http://provider; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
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


@dataclass(eq=False)
class Proxy:
    name: str
    process: psutil.Process
    port: int
    exact: bool = True
    """Whether it passes a reply on byte for byte."""
    wants: dict = field(default_factory=dict)
    share: float = 1
    """Of a round's calls, so that a slow one doesn't take all day."""
    streams: bool = True
    keeps_up: bool = True
    """With 200 streams at once, or 200 calls a second."""
    served: int = 0

    @asynccontextmanager
    async def awake(self):
        """The others stay suspended, so that it has the core to itself."""
        self.process.resume()
        await asyncio.sleep(0.01)
        yield
        self.process.suspend()

    def version_of(self, job):
        # With fewer streams it would wake more often for each event, which is unfair to it.
        share = 1 if job.units_a_call > 1 and self.keeps_up else self.share
        calls = max(round(job.calls * share), 8)
        connections = min(job.connections, calls)
        request = work.edited(job.request, **self.wants)
        return replace(
            job, request=request, exact=self.exact, connections=connections, calls_each=calls // connections
        )


def install():
    for name, package in _FROM_PYPI.items():
        if not list((TOOLS / name).glob(f"lib/*/site-packages/{name}")):
            subprocess.run([sys.executable, "-m", "venv", TOOLS / name], check=True)
            subprocess.run(
                [TOOLS / "uv/bin/uv", "pip", "install", "-q", "--python", TOOLS / name, package], check=True
            )
    if not _PORTKEY.exists():
        options = ("--silent", "--ignore-scripts", "--prefix", TOOLS / "portkey")
        subprocess.run([_program("npm"), "install", *options, "@portkey-ai/gateway@1.15.2"], check=True)


async def start(running, folder, upstream):
    def spawn(*command, **environment):
        process = subprocess.Popen(
            [*map(str, command)],
            cwd=folder,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=running.enter_context((folder / f"{Path(command[0]).name}.err").open("ab")),
            preexec_fn=lambda: os.sched_setaffinity(0, {CORES[-1]}),
        )
        running.callback(process.wait)
        running.callback(kill, process)
        return psutil.Process(process.pid)

    nginx, portkey, litellm = (free_port() for _ in range(3))
    (folder / "nginx.conf").write_text(_NGINX % (upstream.removeprefix("http://"), nginx))
    (folder / "tensorzero.toml").write_text(_TENSORZERO % upstream)
    (address := folder / "tensorzero.url").touch()
    model = {"model": "openai/model-1", "api_base": f"{upstream}/v1", "api_key": "sk-made-up"}
    (folder / "litellm.yaml").write_text(
        json.dumps({"model_list": [{"model_name": "fast", "litellm_params": model}]})
    )
    peers = [
        Proxy("nginx", spawn(_program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"), nginx),
        Proxy(
            "TensorZero",
            spawn(TOOLS / "tensorzero/bin/python", "-c", _RUN_TENSORZERO),
            0,
            exact=False,
            wants={"path": "/openai/v1/chat/completions", "edit": _for_tensorzero},
            share=0.3,
        ),
        Proxy(
            "Portkey",
            spawn(_program("node"), _PORTKEY, f"--port={portkey}", "--headless"),
            portkey,
            exact=False,
            wants={"headers": f"x-portkey-provider: openai\r\nx-portkey-custom-host: {upstream}/v1\r\n"},
            share=0.15,
            streams=False,  # on Node 20 it answers each with a 500
        ),
        Proxy(
            "LiteLLM",
            spawn(
                TOOLS / "litellm/bin/litellm",
                *f"--config litellm.yaml --host 127.0.0.1 --port {litellm}".split(),
                LITELLM_LOCAL_MODEL_COST_MAP="True",
                LITELLM_MASTER_KEY=work.KEY,
            ),
            litellm,
            exact=False,
            share=0.03,
            keeps_up=False,
        ),
    ]
    for _ in range(1_200):
        if found := re.search(r":(\d+).*\n", address.read_text()):
            peers[1].port = int(found[1])
        with suppress(OSError):
            for peer in peers:
                (await asyncio.open_connection("127.0.0.1", peer.port))[1].close()
            return peers
        if peer.process.status() == psutil.STATUS_ZOMBIE:
            break
        await asyncio.sleep(0.1)
    raise SystemExit(
        f"{peer.name} did not start: {[each.read_text()[-500:] for each in folder.glob('*.err')]}"
    )


def _for_tensorzero(body):
    return body.replace(b'"fast"', b'"tensorzero::model_name::fast"', 1)


def _program(name):
    return which(name, path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit(f"the benchmark needs {name}")
