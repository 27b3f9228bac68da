"""Plays exchanges, one at a time, through a gateway whose every provider is one scripted server."""

import asyncio
import json
import math
import re
import tempfile
from contextlib import AsyncExitStack
from itertools import takewhile
from pathlib import Path

from gateway.config import load
from gateway.runtime.gateway import Gateway
from tests.replay.clients import heard_by, validating
from tests.replay.exchanges import json_object
from tests.replay.readings import Said, counts_in, events_in, recorded_reply, said_in, texts_in
from tests.replay.report import Report
from tests.support import wire
from tests.support.gateway import NO_RETRY, PRICE, PROVIDER_KEY, Client, config_for, new_session, until
from tests.support.provider import Provider, answer, reply, stream
from tests.support.strict import violation

TARGETS = (
    # The model, its provider's preset, its dialect, and the rules that it enforces.
    ("claude-opus-5-5", "anthropic", "messages", "messages"),
    ("claude-haiku-4-5", "anthropic", "messages", "messages"),
    ("gpt-6.3-astra", "openai", "responses", "responses"),
    ("gpt-5-mini", "openai", "chat", "chat"),
    ("Qwen/Qwen3.5-27B", "vllm", "chat", "template"),
)
_SECONDS_FOR_A_CALL = 60
_HAS_OTHER_RATES = re.compile(
    r'"(cost|iterations|\w+_requests|audio_tokens|\w+_(1h|12h)_\w+|cache_write_\w*12h\w*)": (\[\{|[0.]*[1-9])'
    r'|"(service_tier|speed|inference_geo)": "(flex|priority|fast|batch|us)"'
    r'|"(web_search|file_search|image_generation)_call"'
).search
"""A reply with any of these isn't priced by its four counts alone, so only its counts are checked."""


async def replay(exchanges):
    async with AsyncExitStack() as running:
        provider = await running.enter_async_context(Provider().running())
        path = Path(running.enter_context(tempfile.TemporaryDirectory()), "scallion.yaml")
        path.write_text(json.dumps(_config(provider.url)))
        records = []
        gateway = Gateway(load(path, {}), keep_spend=False, record_readers=[records.append])
        await running.enter_async_context(gateway.running())
        client = Client(gateway.url, gateway.admin_url, await running.enter_async_context(new_session()))
        openai = await running.enter_async_context(validating(client.openai()))
        anthropic = await running.enter_async_context(validating(client.anthropic()))
        sdks = {"chat": openai, "responses": openai, "messages": anthropic}
        player = Player(provider=provider, client=client, sdks=sdks, records=records)
        for exchange in exchanges:
            await player.play(exchange)
        return player.report


def _config(url):
    config = config_for(url, stack=NO_RETRY, access_log=False, breaker={"failures": 1_000_000})
    config["models"] = {"*": {"targets": [{"provider": "p"}], "price": PRICE}}
    routes = {f"from-{dialect}": ("m", {"dialects": [dialect]}) for dialect in wire.DIALECTS}
    for model, preset, dialect, _ in TARGETS:
        routes[_alias(model)] = (model, {"preset": preset, "dialects": [dialect]})
    for name, (model, provider) in routes.items():
        config["providers"][name] = {"base_url": url, "api_key": PROVIDER_KEY, **provider}
        config["models"][name] = {"targets": [{"provider": name, "model": model}], "price": PRICE}
    return config


def _alias(model):
    return "to-" + re.sub(r"\W", "-", model.lower())


class Wrong(Exception):
    """The gateway did something other than it should."""


class Refused(Exception):
    """The gateway would not translate a request."""


class Player:
    def __init__(self, *, provider, client, sdks, records):
        self.report = Report()
        self._provider = provider
        self._client = client
        self._sdks = sdks
        self._records = records

    async def play(self, exchange):
        await self._check("passed through", exchange.dialect, self._pass_through, exchange)
        if self._provider.seen:
            await self._check("metered", exchange.dialect, self._meter, exchange)
        if exchange.dialect not in wire.DIALECTS:
            return
        for model, _, dialect, rules in TARGETS:
            # What its own provider found invalid has no right translation.
            if dialect != exchange.dialect and exchange.status not in (400, 422):
                route = f"{exchange.dialect} to {model}"
                await self._check(
                    "requests translated", route, self._translate_request, exchange, model, rules
                )
        for dialect in wire.DIALECTS:
            for streams in (False, True) if dialect != exchange.dialect else ():
                route = f"{exchange.dialect} to {dialect}, {'streamed' if streams else 'whole'}"
                await self._check(
                    "replies translated", route, self._translate_reply, exchange, dialect, streams
                )

    async def _check(self, check, route, step, exchange, *arguments):
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_CALL):
                await step(exchange, *arguments)
        except Refused as refusal:
            self.report.refused(check, exchange, route, str(refusal))
        except Wrong as wrong:
            self.report.failed(check, exchange, route, str(wrong))
        except Exception as error:  # An SDK raises all kinds about a reply that it can't read.
            why = " ".join(f"{type(error).__name__}: {error} {error.__cause__ or ''}".split())
            self.report.failed(check, exchange, route, why[:400])
        else:
            self.report.passed(check)

    def _prepare(self, action):
        self._provider.otherwise = action
        self._provider.seen.clear()
        self._records.clear()

    async def _send(self, exchange, body):
        headers = {"content-type": "application/json"}
        if exchange.beta:
            headers["anthropic-beta"] = exchange.beta
        response = await self._client.send(wire.PATHS[exchange.dialect], body, headers=headers)
        await until(lambda: self._records)
        return response

    async def _pass_through(self, exchange):
        self._prepare(_as_recorded(exchange))
        response = await self._send(exchange, exchange.request.encode())
        if not self._provider.seen:
            raise Refused(response.message)
        seen = self._provider.seen[0]
        asked = json.loads(exchange.request)
        options = asked.get("stream_options") or {}
        if exchange.status == 200 and not exchange.streamed and json_object(exchange.body) is None:
            _compare("the status for a reply that is not JSON", response.status, 502)
            return
        _compare("the status", response.status, exchange.status)
        if exchange.dialect == "chat" and asked.get("stream") and not options.get("include_usage"):
            # The gateway asks for the usage, and keeps that event to itself.
            _compare("the request", seen.json, asked | {"stream_options": options | {"include_usage": True}})
            if exchange.streamed:
                _compare("the events", _with_choices(response.body.decode()), _with_choices(exchange.body))
                return
        else:
            _compare("the request", seen.body, exchange.request.encode())
        expected = exchange.body.encode()
        if exchange.streamed and recorded_reply(exchange).get("error") and b"[DONE]" not in response.body:
            expected = expected.removesuffix(b"data: [DONE]\n\n")  # A stream ends at its error.
        _compare("the reply", response.body, expected)

    async def _meter(self, exchange):
        """Checks the record of the call that was just passed through."""
        await until(lambda: self._records)
        record = self._records[-1]
        counts = _recorded_counts(exchange)
        if exchange.status >= 400:
            _compare("the cost of an error", record.usd, 0)
        if counts is None:
            return
        _compare("the usage", _counts_of(record), counts)
        _compare("the estimated cost", record.estimated_usd, 0)
        usd = counts.fresh * PRICE["input"] + counts.output * PRICE["output"]
        usd += counts.read * PRICE["cache_read"] + counts.written * PRICE["cache_write"]
        plain = not _HAS_OTHER_RATES(json.dumps(recorded_reply(exchange)))
        if plain and not math.isclose(record.usd, usd / 1e6, abs_tol=2e-9):
            raise Wrong(f"the cost is {record.usd}, not {usd / 1e6}")

    async def _translate_request(self, exchange, model, rules):
        self._prepare(answer())
        response = await self._send(exchange, json.loads(exchange.request) | {"model": _alias(model)})
        if not self._provider.seen:
            raise Refused(response.message)
        seen = self._provider.seen[0]
        message = violation(rules, model, seen.json, seen.headers)
        if message:
            raise Wrong(f"the provider would refuse it: {message}")
        _compare("the status", response.status, 200)
        arrived = "\n".join(texts_in(seen.json))
        for text in texts_in(json.loads(exchange.request)):
            if text.strip() not in arrived:
                raise Wrong(f"a text of the prompt did not arrive: {text[:80]!r}")

    async def _translate_reply(self, exchange, dialect, streams):
        self._prepare(_as_recorded(exchange))
        heard = await heard_by(self._sdks[dialect], dialect, f"from-{exchange.dialect}", stream=streams)
        await until(lambda: self._records)
        if not self._provider.seen:
            raise Wrong("the provider was not called")
        said = (
            Said("error") if exchange.status >= 400 else said_in(exchange.dialect, recorded_reply(exchange))
        )
        _compare("the ending", heard.ending, said.ending)
        if said.ending != "error":
            _compare("the text", heard.text, said.text)
            _compare("the tool calls", heard.calls, said.calls)
        if counts := _recorded_counts(exchange):
            _compare("the usage", _counts_of(self._records[-1]), counts)


def _recorded_counts(exchange):
    recorded = recorded_reply(exchange)
    return None if exchange.status >= 400 or recorded.get("error") else counts_in(exchange.dialect, recorded)


def _counts_of(record):
    return wire.Counts(
        record.input_tokens, record.output_tokens, record.cache_read_tokens, record.cache_write_tokens
    )


def _as_recorded(exchange):
    body = exchange.body.encode()
    if exchange.streamed and exchange.status == 200:
        return stream(body)
    return reply(body, exchange.status, {"content-type": exchange.content_type})


def _with_choices(events):
    return [event for event in events_in(events) if event.get("choices") or not event.get("usage")]


def _compare(what, got, expected):
    if got == expected:
        return
    both = (repr(got), repr(expected))
    alike = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*both, strict=False))))
    got, expected = (each[max(alike - 60, 0) :][:140] for each in both)
    raise Wrong(f"{what}: got {got}, expected {expected}")
