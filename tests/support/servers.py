"""Real Redis and Valkey servers, on loopback: alone, as a cluster, and under Sentinel."""

import os
import random
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.outside import TOOLS, installed

# Below those that the kernel gives to outgoing connections, one of which could take a stopped server's.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 4
_PORTS = iter(random.SystemRandom().sample(range(15_000 + _WORKER, 32_000, 4), 4_000))


def on_stores(*kinds):
    return pytest.mark.parametrize("store_url", kinds, indirect=True)


on_every_store = on_stores("embedded", "redis", "cluster")
on_both_stores = on_stores("embedded", "redis")
on_redis = on_stores("redis")


def program(name):
    """`redis-server` or `valkey-server`: the machine's own, or else conda-forge's."""
    folder = TOOLS / name
    return shutil.which(name) or installed(
        folder / "bin" / name, "micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", name
    )


def free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(redis.ConnectionError, redis.ResponseError):
            if condition():
                return
        assert time.monotonic() < deadline, "a server took too long"
        time.sleep(0.02)


class Server:
    def __init__(self, folder, *lines, name="redis-server", flags=(), password=None):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = folder / str(self.port)
        self.folder.mkdir()
        own = ["bind 127.0.0.1", f"port {self.port}", *([] if flags else ['save ""'])]
        (self.folder / "conf").write_text("\n".join([*own, *lines, f'requirepass "{password or ""}"', ""]))
        self._command = [program(name), self.folder / "conf", *flags]
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 1))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()

    def start(self):
        self.process = subprocess.Popen(self._command, cwd=self.folder, stdout=subprocess.DEVNULL, env={})
        wait_for(self.client.ping)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def do(self, *command):
        return self.client.execute_command(*command)


@contextmanager
def cluster(folder):
    with ExitStack() as running:
        nodes, buses = [], []
        for first in (0, 5462, 10924):
            buses.append(free_port())
            lines = ("cluster-enabled yes", f"cluster-port {buses[-1]}")
            nodes.append(running.enter_context(Server(folder, *lines, name="valkey-server")))
            nodes[-1].do("CLUSTER", "ADDSLOTSRANGE", first, min(first + 5461, 16383))
            nodes[-1].do("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        wait_for(lambda: all("cluster_state:ok" in str(node.do("CLUSTER", "INFO")) for node in nodes))
        yield nodes


@contextmanager
def under_sentinel(folder, password):
    """A master, its replica and one Sentinel, which knows the master as `main`."""
    with ExitStack() as running:
        quick = ("repl-diskless-sync-delay 0", f"masterauth {password}")
        master = running.enter_context(Server(folder, *quick, password=password))
        follows = f"replicaof 127.0.0.1 {master.port}"
        replica = running.enter_context(Server(folder, *quick, follows, password=password))
        wait_for(lambda: replica.client.info()["master_link_status"] == "up")
        lines = (
            f"sentinel monitor main 127.0.0.1 {master.port} 1",
            f"sentinel auth-pass main {password}",
            "sentinel down-after-milliseconds main 1000",
            "sentinel failover-timeout main 3000",
        )
        sentinel = running.enter_context(Server(folder, *lines, flags=["--sentinel"]))
        wait_for(
            lambda: [each["master-link-status"] for each in sentinel.client.sentinel_slaves("main")] == ["ok"]
        )
        yield master, replica, sentinel
