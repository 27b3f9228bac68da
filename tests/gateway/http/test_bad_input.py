"""A bad request gets a quick, clear error in its dialect, holds nothing, and leaves other calls alone."""

import asyncio
import gzip
import json

import pytest

from tests.support import wire
from tests.support.gateway import KEY, OTHER_KEY, model, raw_head, read_response
from tests.support.wire import PATHS

GOOD = json.dumps(wire.request("chat")).encode()


@pytest.fixture
async def gateway(start, provider, caplog):
    """Its one request of the day is still there after whatever a test has sent."""
    gateway = await start(key={"limits": {"requests": "1/day", "concurrency": 1}})
    yield gateway
    assert provider.seen == []
    assert (await gateway.call()).status == 200
    assert not [record for record in caplog.get_records("call") if record.levelname != "DEBUG"]


BAD_BODIES = {
    "not valid JSON": [b"", b"{", b'{"model": "m"} x', b'{"model": "m", "x": NaN}', b"\xef\xbb\xbf{}"],
    "must be a JSON object": [b"[]", b'"m"', b"null"],
    "not UTF-8": [b'{"model": "m", "x": "\xff"}'],
    "nested too deeply": [b'{"model": "m", "x": %b}' % (b"[" * 200_000 + b"]" * 200_000)],
    "duplicate": [
        b'{"model": "x", "model": "m"}',
        b'{"model":"m","mod\\u0065l":"m"}',
        b'{"a":1,"model":"m","a":1}',
    ],
    "must be spelled `model`": [b'{"model": "m", "MODEL": "dear"}'],
    "must be spelled `": [
        b'{"model": "m", "Background": true}',
        b'{"model": "m", "Previous_Response_Id": "r"}',
    ],
    "`model`": [b"{}", b'{"model": 5}', b'{"model": ""}', b'{"model": "%b"}' % (b"m" * 300)],
    "`stream`": [b'{"model": "m", "stream": "true"}'],
    "top-level fields": [json.dumps(dict.fromkeys(range(1001), 0)).encode()],
    "too many JSON values": [
        b'{"model": "m", "container": [%b]}' % b",".join([item] * count)
        for item, count in ((b'{"a":1}', 250_000), (b"[]", 500_000), (b"1", 4_000_001))
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("dialect", PATHS)
async def test_a_malformed_body_is_refused_with_its_cause(gateway, dialect):
    for cause, bodies in BAD_BODIES.items():
        for body in bodies:
            got = await gateway.send(PATHS[dialect], body)
            assert (got.status, got.code, cause in got.message) == (400, "invalid_request", True), got.body
            assert got.json["error"]["type"] == "invalid_request_error"
            assert (got.json.get("type") == "error") == (dialect == "messages")


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": "9"},
        {"n": 0},
        {"n": 1.5},
        {"stream_options": []},
        {"stream_options": {"include_usage": 1}},
        {"stream_options": {"Include_Usage": False}},
    ],
)
async def test_a_field_that_the_gateway_acts_on_must_have_its_type(gateway, fields):
    got = await gateway.call(stream=True, **fields)
    assert (got.status, got.code) == (400, "invalid_request")


async def test_deep_nesting_and_absurd_caps_that_are_valid_pass(start):
    gateway = await start(team={"limits": {"tokens": "1M/min"}, "budget": {"usd": "5/day"}})
    deep = b'{"model": "m", "messages": [%b]}' % (b'{"content":' * 500 + b"1" + b"}" * 500)
    assert (await gateway.send(PATHS["chat"], deep)).status == 200
    assert (await gateway.call(max_tokens=10**30, n=10**18)).status == 200


@pytest.mark.parametrize("chunked", [None, True])
async def test_33_mebibytes_get_a_well_formed_413(gateway, chunked):
    got = await gateway.send(PATHS["messages"], b" " * 33 * 2**20, chunked=chunked)
    assert (got.status, got.code, got.json["error"]["type"]) == (
        413,
        "request_too_large",
        "request_too_large",
    )


async def test_the_size_limit_is_exact_also_once_inflated(start):
    gateway = await start(max_body="1KiB")
    for size, status in ((1024, 200), (1025, 413), (500_000, 413)):
        assert (await gateway.send(PATHS["chat"], GOOD.ljust(size))).status == status
        packed = gzip.compress(GOOD.ljust(size))
        assert (
            await gateway.send(PATHS["chat"], packed, headers={"content-encoding": "gzip"})
        ).status == status


@pytest.mark.parametrize(
    ("encoding", "body", "status"),
    [("gzip", GOOD, 400), ("gzip", gzip.compress(GOOD)[:-9], 400), ("deflate", GOOD, 400), ("br", GOOD, 415)],
    ids=range(4),
)
async def test_a_bad_encoding_is_refused(gateway, encoding, body, status):
    got = await gateway.send(PATHS["chat"], body, headers={"content-encoding": encoding})
    assert (got.status, got.code) == (status, "invalid_request")


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 not http\r\n\r\n", 400),
        (raw_head(PATHS["chat"], "ten"), 400),
        (raw_head(PATHS["chat"], 0, f"x-api-key: {KEY}\x00"), 400),
        (raw_head(PATHS["chat"], 5, "transfer-encoding: chunked"), 400),
        (raw_head(PATHS["chat"], None, "transfer-encoding: chunked") + b"zz\r\n", 400),
        (raw_head(PATHS["chat"], 0, "x-long: " + "x" * 40_000), 431),
    ],
    ids=range(6),
)
async def test_bad_http_gets_json_that_quotes_nothing(gateway, data, status):
    async with gateway.socket(data) as (reader, _):
        got = await read_response(reader)
    assert (got.status, bool(got.code), KEY in got.message) == (status, True, False)


async def test_a_bad_chunk_after_good_ones_is_refused_at_once(gateway):
    head = raw_head(PATHS["chat"], None, "transfer-encoding: chunked", "expect: 100-continue")
    async with gateway.socket(head) as (reader, writer):
        assert (await read_response(reader)).status == 100
        writer.write(b"1\r\n{\r\nzz\r\n")
        assert (await read_response(reader)).code == "invalid_request"


@pytest.mark.parametrize("sent", [40, -10], ids=["headers", "body"])
async def test_a_stalled_request_times_out(gateway, clock, sent):
    async with gateway.socket((raw_head(PATHS["messages"], len(GOOD)) + GOOD)[:sent]) as (reader, _):
        await gateway.send("/v1/models")
        clock.advance(10)
        got = await read_response(reader)
    assert (got.status, got.code, got.json["type"]) == (408, "request_timeout", "error")


async def test_a_trickle_times_out_and_a_steady_upload_does_not(start, clock):
    gateway, body = await start(), GOOD.ljust(400_000)
    for step, pieces, status in ((1, 2, 408), (100_000, 4, 200)):
        async with gateway.socket(raw_head(PATHS["chat"], len(body))) as (reader, writer):
            for start_at in range(0, pieces * step, step):
                writer.write(body[start_at : start_at + step])
                await gateway.send("/v1/models")
                clock.advance(6)
            assert (await read_response(reader)).status == status


async def test_an_idle_connection_is_kept_and_one_that_never_spoke_is_closed(gateway, clock):
    models = f"GET /v1/models HTTP/1.1\r\nhost: x\r\nx-api-key: {KEY}\r\n\r\n".encode()
    async with gateway.socket(models) as (reader, writer), gateway.socket() as (silent, _):
        await read_response(reader)
        await gateway.send("/v1/models")
        clock.advance(100)
        assert await asyncio.wait_for(silent.read(), 5) == b""
        writer.write(models)
        assert (await read_response(reader)).status == 200


async def test_keys_models_and_routes_are_checked(start, provider):
    providers = {"p": {"base_url": provider.url, "dialects": ["chat", "messages"]}}
    models = {"m": model(), "dear": model()}
    gateway = await start(providers=providers, models=models, team={"models": ["m"]})
    websocket = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    for got, expected in [
        (await gateway.call(key=None), (401, "invalid_api_key")),
        (await gateway.call(key="wrong"), (401, "invalid_api_key")),
        (await gateway.call(model="dear"), (403, "not_allowed")),
        (await gateway.call("messages", fallbacks=[{"model": "dear"}]), (403, "not_allowed")),
        (await gateway.call("messages", tools=[{"type": "advisor", "model": "dear"}]), (403, "not_allowed")),
        (
            await gateway.send(PATHS["messages"], b'{"model":"m","tools":[{"model":"dear","model":"m"}]}'),
            (403, "not_allowed"),
        ),
        (await gateway.call("messages", key=OTHER_KEY, fallbacks=[{"model": "x"}]), (404, "model_not_found")),
        (await gateway.call(model="unknown"), (404, "model_not_found")),
        (await gateway.call("embeddings"), (400, "invalid_request")),
        (await gateway.send("/v1/chat/completions"), (405, "invalid_request")),
        (await gateway.send("/chat/completions", GOOD), (404, "not_found")),
        (await gateway.send("/v1/responses", headers=websocket), (426, "invalid_request")),
    ]:
        assert (got.status, got.code) == expected
    assert (await gateway.send("/api/hello", method="HEAD", key=None)).status == 404
    assert provider.seen == []
