"""Uses every route of a real gateway as a client would, and notes what came back.

Each route is called on something that exists and must succeed, so no 404 can pass for an answer.
"""

import asyncio
import json
import signal

from prometheus_client.parser import text_string_to_metric_families

from tests.promises.surface import ENVIRONMENT
from tests.support import wire
from tests.support.agents import calls, says
from tests.support.gateway import ADMIN_KEY, KEY, OTHER_KEY, SCALLION, config_for, model, served
from tests.support.provider import Provider, reply

TOOLS = '''
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b
'''
PROMISED_HEADERS = (
    "x-gateway-",
    "x-ratelimit-",
    "anthropic-ratelimit-",
    "retry-after",
    "x-should-",
    "x-accel-",
)
MCP_HEADERS = {"content-type": "application/json", "accept": "application/json, text/event-stream"}


def tour_config(url):
    config = config_for(url)
    config["providers"]["spare"] = config["providers"]["p"]
    config["providers"]["chat_only"] = config["providers"]["p"] | {"dialects": ["chat"]}
    config["models"]["either"] = model(targets=[{"provider": "p"}, {"provider": "spare"}])
    config["models"]["fragile"] = model(fallbacks=["m"])
    config["models"]["translated"] = model(targets=[{"provider": "chat_only"}])
    guardrail = {"check": "patterns", "patterns": ["forbidden"], "at": "input"}
    config["stack"] = [
        "metrics",
        {"guardrail": guardrail},
        "team",
        "rate_limit",
        "budget",
        "retry",
        "timeout",
    ]
    config["tools"] = {"add": {"python": "tour_tools:add"}, "refund": {"python": "tour_tools:add"}}
    config["policy"] = [{"tool": "refund", "effect": "require_approval"}]
    config["agents"] = {"helper": {"model": "m", "tools": ["add", "refund"], "memory": True}}
    config["teams"]["a"] |= {
        "agents": ["helper"],
        "tools": ["add"],
        "limits": [{"requests": "1000/min", "tokens": "10000000/min"}, {"requests": "1/day", "shadow": True}],
        "budget": {"usd": "100/month"},
    }
    config["teams"]["b"] |= {"limits": {"requests": "1/day"}, "stack": ["cache"]}
    config["teams"]["poor"] = {"keys": {"k": {"secret": "poor-team-secret"}}, "budget": {"tokens": "0/month"}}
    return config


def fields_in(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from fields_in(item, f"{path}[]")
    elif isinstance(value, dict):
        for name, item in value.items():
            yield f"{path}.{name}"
            yield from fields_in(item, f"{path}.{name}")


def metrics_in(text):
    """A metric's labels are pinned whole: one more would split the series that dashboards select."""
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            yield f"{family.type} {sample.name}{{{','.join(sorted(sample.labels))}}}"


class Tour:
    def __init__(self, gateway, provider):
        self.gateway = gateway
        self.provider = provider
        self.facts = {name: set() for name in ("routes", "fields", "headers", "metrics", "access_log")}

    async def visit(self, route, body=None, *, status=200, query="", key=KEY, headers=(), **names):
        """`route` is a method and a pattern, such as `GET /v1/sessions/{id}`, perhaps after `admin`."""
        *listener, method, pattern = route.split()
        url = self.gateway.url
        if listener:
            url = self.gateway.admin_url
            key = ADMIN_KEY
        url += pattern.format(**names) + query
        response = await self.gateway.send(url, body, method=method, key=key, headers=headers)
        assert response.status == status, f"{route}: {response.status} {response.body}"
        label = route
        if status == 200:
            self.facts["routes"].add(route)
        else:
            label = f"{route} {status} {response.json['error'].get('code')}"
        for name in response.headers:
            if name.lower().startswith(PROMISED_HEADERS):
                self.facts["headers"].add(f"{label}: {name.lower()}")
        kind = response.headers.get("content-type", "").partition(";")[0]
        is_from_provider = status == 200 and (pattern in wire.PATHS.values() or "/responses/" in pattern)
        if kind == "application/json" and response.body and not is_from_provider:
            self.facts["fields"].update(f"{label}: {field}" for field in fields_in(response.json))
        return response

    async def model_calls(self):
        for dialect in wire.DIALECTS:
            for stream in (False, True):
                await self.visit(f"POST {wire.PATHS[dialect]}", wire.request(dialect, stream=stream))
        await self.visit("POST /v1/embeddings", {"model": "m", "input": "Hi"})
        chat = "POST /v1/chat/completions"
        await self.visit(chat, wire.request("chat", model="either"), headers={"x-gateway-session": "mine"})
        usual = self.provider.otherwise
        self.provider.otherwise = self.fails_for("fragile")
        await self.visit(chat, wire.request("chat", model="fragile"))
        self.provider.otherwise = usual
        translated = wire.request("messages", model="translated", max_tokens=9, top_k=3)
        await self.visit("POST /v1/messages", translated)
        await self.visit("POST /v1/messages/count_tokens", wire.request("messages", model="translated"))
        self.provider.will(reply({"input_tokens": 3}))
        await self.visit("POST /v1/responses/input_tokens", wire.request("responses"))
        await self.visit("POST /v1/responses/compact", wire.request("responses"))
        await self.visit("GET /v1/models")
        await self.visit("GET /v1/models", headers={"anthropic-version": "2023-06-01"})
        await self.visit("GET /v1/models/{name}", name="m")
        await self.visit("GET /v1/usage")

    def fails_for(self, name):
        usual = self.provider.otherwise
        overloaded = reply({"error": {"message": "Overloaded."}}, 503, {"retry-after-ms": "1"})
        return lambda request, seen: (overloaded if seen.json["model"] == name else usual)(request, seen)

    async def refusals(self):
        chat = "POST /v1/chat/completions"
        for _ in ("miss", "hit"):
            await self.visit(chat, wire.request("chat", temperature=0), key=OTHER_KEY)
        await self.visit(chat, wire.request("chat", "Another"), key=OTHER_KEY, status=429)
        await self.visit(chat, wire.request("chat"), key="poor-team-secret", status=429)
        await self.visit(chat, wire.request("chat"), key="no-such-key", status=401)
        await self.visit(chat, wire.request("chat", model="unknown"), status=404)
        await self.visit(chat, wire.request("chat", "A forbidden word"), status=400)
        await self.visit(chat, b"{", status=400)
        self.provider.will(*[reply(status=302)] * 3)
        await self.visit(chat, wire.request("chat"), status=502)
        self.provider.script.clear()

    async def stored_responses(self):
        made = await self.visit("POST /v1/responses", wire.request("responses"))
        for route in (
            "GET /v1/responses/{id}",
            "GET /v1/responses/{id}/input_items",
            "POST /v1/responses/{id}/cancel",
            "DELETE /v1/responses/{id}",
        ):
            self.provider.will(reply())
            await self.visit(route, id=made.json["id"])

    async def turn(self, *script, **fields):
        self.provider.will(*script)
        return await self.visit("POST /v1/agents/{name}/turns", {"input": "Hi", **fields}, name="helper")

    async def agents(self):
        await self.visit("GET /v1/agents")
        streamed = await self.turn(calls(("add", {"a": 1, "b": 2}), thinks=True), says("3"), stream=True)
        for line in streamed.body.decode().splitlines():
            if line.startswith("data: "):
                event = json.loads(line.removeprefix("data: "))
                self.facts["fields"].update(f"event {event['type']}: {field}" for field in fields_in(event))
        await self.turn(input="A forbidden word")
        self.provider.will(says("Hello"))
        await self.visit("POST /v1/chat/completions", wire.request("chat", model="agent/helper"))
        await self.turn(calls(("remember", {"fact": "Likes tea."})), says("Noted."), user="ada")
        memories = await self.visit("GET /v1/memories", query="?user=ada")
        await self.visit("DELETE /v1/memories/{id}", query="?user=ada", id=memories.json["memories"][0]["id"])
        await self.visit("DELETE /v1/memories", query="?user=ada")
        call = {"name": "add", "arguments": {"a": 1, "b": 2}}
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
        await self.visit("POST /mcp", message, headers=MCP_HEADERS)

    async def approvals(self):
        await self.turn(calls(("refund", {"a": 1, "b": 2})), session="paused")
        await self.visit("GET /v1/sessions/{id}", id="paused")
        await self.visit("GET /v1/sessions", query="?limit=1")
        await self.scrape()
        listed = await self.visit("admin GET /admin/approvals", query="?team=a&limit=5")
        approval = listed.json["approvals"][0]["id"]
        decision = {"decision": "approve", "arguments": {"a": 2, "b": 2}, "reason": "Fine"}
        await self.visit("admin POST /admin/approvals/{id}", decision, id=approval)
        await self.visit("admin POST /admin/approvals/{id}", decision, id=approval, status=409)
        self.provider.will(says("Done."))
        await self.visit("POST /v1/sessions/{id}/resume", {"wait": "1s", "stream": False}, id="paused")
        await self.visit("admin GET /admin/approvals/{id}", id=approval)
        await self.visit("GET /v1/sessions/{id}", id="paused")
        await self.turn(calls(("refund", {"a": 1, "b": 2})), session="paused")
        await self.visit("POST /v1/sessions/{id}/cancel", id="paused")
        await self.visit("DELETE /v1/sessions/{id}", id="paused")

    async def administration(self):
        wanted = {
            "team": "a",
            "name": "ci",
            "expires": "30d",
            "models": ["m"],
            "limits": {"requests": "5/min"},
            "budget": {"usd": "5/month"},
        }
        issued = await self.visit("admin POST /admin/keys", wanted)
        await self.visit("admin POST /admin/keys", wanted, status=409)
        await self.visit("admin GET /admin/keys", query="?team=a")
        await self.visit("admin PATCH /admin/keys/{id}", {"expires": "60d"}, id=issued.json["id"])
        await self.visit("admin DELETE /admin/keys/{id}", id=issued.json["id"])
        await self.visit("admin POST /admin/budgets/grants", {"team": "a", "usd": 5, "reason": "A launch"})
        ledger = await self.visit("admin GET /admin/ledger")
        await self.visit("admin POST /admin/ledger", ledger.body)
        await self.visit("admin GET /admin/usage/report", query="?by=day,team,key,model")
        for path in ("/admin/usage", "/admin/budgets", "/admin/status", "/admin/audit"):
            await self.visit(f"admin GET {path}")
        for path in ("/", "/healthz", "/readyz", "/metrics"):
            await self.visit(f"admin GET {path}")
            await self.visit(f"admin HEAD {path}")

    async def commands(self):
        """Those that take their key from the environment."""
        await self.command("keys", "--url", self.gateway.admin_url, SCALLION_ADMIN_KEY=ADMIN_KEY)
        self.provider.will(says("Hello from the agent."))
        said = await self.command("chat", "helper", "--url", self.gateway.url, SCALLION_KEY=KEY)
        assert "Hello from the agent." in said

    async def command(self, *arguments, **variables):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            SCALLION, *arguments, env=ENVIRONMENT | variables, stdin=pipe, stdout=pipe, stderr=pipe
        )
        output, errors = await process.communicate(b"Hi\n")
        assert process.returncode == 0, errors
        return output.decode()

    async def scrape(self):
        response = await self.visit("admin GET /metrics")
        self.facts["metrics"].update(metrics_in(response.body.decode()))

    async def read_the_log(self):
        self.gateway.process.send_signal(signal.SIGTERM)
        for line in (await self.gateway.process.stdout.read()).splitlines():
            entry = json.loads(line)
            self.facts["access_log"].update(f"field {name}" for name in entry)
            self.facts["access_log"].add(f"outcome {entry['outcome']}")


async def take_the_tour(folder):
    """The facts that it found, by the name of their file in `released/`."""
    async with Provider().running() as provider:
        (folder / "tour_tools.py").write_text(TOOLS)
        path = folder / "scallion.yaml"
        path.write_text(json.dumps(tour_config(provider.url)))
        async with served("serve", "--config", path, env=ENVIRONMENT) as gateway:
            tour = Tour(gateway, provider)
            await tour.model_calls()
            await tour.refusals()
            await tour.stored_responses()
            await tour.agents()
            await tour.approvals()
            await tour.administration()
            await tour.commands()
            await tour.scrape()
            await tour.read_the_log()
    return tour.facts
