"""What goes in comes out: bodies, headers and queries, in both directions."""

import asyncio
import gzip
import hashlib
import json
import zlib

import pytest

from tests.support import wire
from tests.support.gateway import KEY, PROVIDER_KEY, raw_head, read_response
from tests.support.provider import reply, stream
from tests.support.wire import DIALECTS, PATHS

ODD_BODY = (
    '{ "zeta" : 1.0e0,\n\t"model":  "%s" , "made_up": {"model": "alias", "big": 1234567890123456789012345},'
    ' "messages": [{"role":"user","content":"caf\\u00e9 é \\ud83d half","made_up":[1 ,2]}], "alpha":null }\n'
)

SIGNED = {
    "model": "alias",
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "t", "input_schema": {}, "cache_control": {"type": "ephemeral", "ttl": "1h"}}],
    "messages": [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "c2ln+/=="},
                {"type": "redacted_thinking", "data": "b3BhcXVl"},
                {
                    "type": "tool_use",
                    "id": "1",
                    "name": "t",
                    "input": {},
                    "cache_control": {"type": "ephemeral"},
                },
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "cache_control": {"type": "ephemeral"}}],
        },
    ],
}


@pytest.mark.parametrize("dialect", PATHS)
@pytest.mark.parametrize("name", ["m", "alias"])
async def test_bodies_pass_byte_for_byte_but_for_an_alias(gateway, provider, dialect, name):
    answer = json.dumps(wire.whole(dialect) | {"made_up": [1.10, None]}, indent=3).encode() + b"\n"
    provider.will(reply(answer))
    got = await gateway.send(PATHS[dialect], (ODD_BODY % name).encode())
    assert provider.seen[0].body == (ODD_BODY % "m").encode()
    assert (got.status, got.body) == (200, answer)


async def test_signed_thinking_and_cache_control_arrive_in_place(gateway, provider):
    await gateway.send(PATHS["messages"], SIGNED)
    assert provider.seen[0].body == json.dumps(SIGNED | {"model": "m"}).encode()


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("ending", "colon", "size"),
    [(b"\n", b": ", 10**6), (b"\r\n", b": ", 1), (b"\r", b": ", 1), (b"\n", b":", 1), (b"\r\n", b":", 7)],
)
async def test_a_stream_passes_whole_however_it_is_framed(gateway, provider, dialect, ending, colon, size):
    first, *others = wire.events(dialect)
    data = b"".join([b": hello\n\n", first, b": still here\n\n", *others, b": bye\n\n"])
    data = (
        data.replace(b"data: ", b"data" + colon).replace(b"event: ", b"event" + colon).replace(b"\n", ending)
    )
    provider.will(stream(*(data[at : at + size] for at in range(0, len(data), size))))
    got = await gateway.call(dialect, stream=True, stream_options={"include_usage": True})
    assert got.body == data
    usage = await gateway.usage()
    assert (usage["input_tokens"], usage["output_tokens"], usage["estimated_usd"]) == (10, 20, 0)


async def test_events_leave_as_they_come(gateway, provider):
    go_on, (first, *others) = asyncio.Event(), wire.events("messages")
    provider.will(stream(first, go_on, *others))
    async with gateway.open(PATHS["messages"], wire.request("messages", stream=True)) as response:
        assert await response.content.readexactly(len(first)) == first
        go_on.set()
        assert await response.read() == b"".join(others)


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (b"", b',"stream_options":{"include_usage":true}'),
        (b', "stream_options": null', b', "stream_options": {"include_usage":true}'),
        (b', "stream_options": {"x": 1}', b', "stream_options": {"x": 1,"include_usage":true}'),
        (b', "stream_options": { "include_usage": false }', b', "stream_options": { "include_usage": true }'),
    ],
)
async def test_usage_is_asked_for_and_then_withheld(gateway, provider, given, sent):
    got = await gateway.send(PATHS["chat"], b'{"model": "m", "stream": true%b}' % given)
    assert provider.seen[0].body == b'{"model": "m", "stream": true%b}' % sent
    assert got.body == b"".join(wire.events("chat", with_usage=False))
    assert (await gateway.usage())["output_tokens"] == 20


async def test_end_to_end_headers_and_the_query_pass_both_ways(gateway, provider):
    back = [("X-Made-Up", "1"), ("X-Made-Up", "2"), ("request-id", "theirs"), ("x-codex-turn-state", "s")]
    kept = [("Set-Cookie", "a=b"), ("Alt-Svc", 'h3=":443"'), ("Connection", "x-hop"), ("x-hop", "1")]
    provider.will(reply(wire.whole("messages"), headers=back + kept))
    sent = [("anthropic-beta", "a"), ("anthropic-beta", "b"), ("session-id", "s"), ("User-Agent", "agent/1")]
    ours = {
        "cookie": "a=b",
        "x-api-key": "stale",
        "proxy-authorization": "x",
        "connection": "x-hop",
        "x-hop": "1",
    }
    ours |= {"x-gateway-session": "s", "x-goog-api-key": KEY, "te": "trailers"}
    target = "/v1/messages?beta=true&a=%2F+b&a="
    got = await gateway.send(
        f"{target}&key={KEY}&{KEY}", wire.request("messages"), headers=[*sent, *ours.items()]
    )

    seen = provider.seen[0]
    assert seen.target == target
    assert [pair for pair in seen.headers.items() if pair in sent] == sent
    assert seen.headers.getall("x-api-key") == [PROVIDER_KEY]
    assert {*ours, "authorization"} & set(map(str.lower, seen.headers)) == {"x-api-key"}
    assert seen.headers["host"] == f"127.0.0.1:{provider.port}"
    assert [pair for pair in got.headers.items() if pair in back + kept] == back
    assert got.headers["x-gateway-request-id"].startswith("req_")


async def test_configured_headers_and_query_win_over_the_clients(start, provider):
    gateway = await start(base_url=f"{provider.url}/?api-version=1", provider={"headers": {"X-Org": "ours"}})
    await gateway.send("/v1/chat/completions?a=b", wire.request("chat"), headers={"x-org": "theirs"})
    seen = provider.seen[0]
    assert seen.target == "/v1/chat/completions?api-version=1&a=b"
    assert seen.headers.getall("x-org") == ["ours"]
    assert seen.headers["authorization"] == f"Bearer {PROVIDER_KEY}"


async def test_five_mebibytes_pass_each_way(gateway, provider):
    answer = json.dumps(wire.whole("embeddings") | {"data": [{"embedding": [0.123456] * 550_000}]}).encode()
    provider.will(reply(answer))
    body = json.dumps(wire.request("embeddings", "word " * 2**20)).encode()
    got = await gateway.send(PATHS["embeddings"], body)
    assert min(len(body), len(answer)) > 5 * 2**20
    assert (provider.seen[0].body == body, got.body == answer) == (True, True)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_a_compressed_request_goes_upstream_inflated(gateway, provider, encoding, compress):
    body = json.dumps(wire.request("chat")).encode()
    got = await gateway.send(PATHS["chat"], compress(body), headers={"content-encoding": encoding})
    assert (got.status, provider.seen[0].body) == (200, body)
    assert "content-encoding" not in provider.seen[0].headers


async def test_a_provider_that_ignores_stream_is_passed_on_and_metered(gateway, provider):
    provider.will(reply(wire.whole("chat")))
    assert (await gateway.call(stream=True)).json == wire.whole("chat")
    assert (await gateway.usage())["output_tokens"] == 20


async def test_what_lenient_parsers_take_is_passed_and_metered(gateway, provider):
    odd = b'data: {"choices":[{"delta":{"content":"\\ud83d \xff"},"logprobs":[-Infinity, NaN]}]}\n\n'
    steps = [odd, b'data: {"choices": "none"}\n\n', *wire.events("chat")]
    provider.will(stream(*steps))
    got = await gateway.call(stream=True, stream_options={"include_usage": True})
    assert got.body == b"".join(steps)
    assert (await gateway.usage())["output_tokens"] == 20


async def test_a_stream_reaches_an_http_1_0_client(gateway):
    body = json.dumps(wire.request("messages", stream=True)).encode()
    async with gateway.socket(raw_head(PATHS["messages"], len(body), version="1.0") + body) as (reader, _):
        assert (await read_response(reader)).status == 200
        assert await reader.read() == b"".join(wire.events("messages"))


@pytest.mark.slow
async def test_pipelined_and_h2c_offering_requests_are_served(gateway):
    body = json.dumps(wire.request("chat")).encode()
    plain = raw_head(PATHS["chat"], len(body)) + body
    offer = raw_head(PATHS["chat"], len(body), "connection: Upgrade, HTTP2-Settings", "upgrade: h2c") + body
    async with gateway.socket(plain + plain + offer) as (reader, writer):
        assert [(await read_response(reader)).json["id"] for _ in range(3)] == [
            f"chatcmpl-{n}" for n in "123"
        ]
        writer.write(offer)
        assert (await read_response(reader)).status == 200


async def test_expect_continue_is_answered(gateway):
    body = json.dumps(wire.request("chat")).encode()
    async with gateway.socket(raw_head(PATHS["chat"], len(body), "expect: 100-continue")) as (reader, writer):
        assert (await read_response(reader)).status == 100
        writer.write(body)
        assert (await read_response(reader)).status == 200


async def test_a_key_is_taken_by_either_header_by_hash_and_in_rotation(start):
    gateway = await start(key={"secret": ["old", "new"], "sha256": hashlib.sha256(b"hashed").hexdigest()})
    assert [(await gateway.call(key=key)).status for key in ("old", "new", "hashed", "x")] == [
        200,
        200,
        200,
        401,
    ]
    assert (await gateway.call(key="stale", headers={"x-api-key": "new"})).status == 200


async def test_a_usage_event_with_an_empty_choice_is_withheld_too(gateway, provider):
    *content, done = wire.events("chat", with_usage=False)
    usage = {"choices": [{"index": 0, "delta": {}}], "usage": wire.usage("chat", wire.USUAL)}
    provider.will(stream(*content, wire.event(usage, named=False), done))
    assert (await gateway.call(stream=True)).body == b"".join([*content, done])


@pytest.mark.slow
async def test_punctuation_inside_text_is_only_text(gateway):
    assert (await gateway.call(prompt='{"at": "12:00:01", "n": [3]}\n' * 300_000)).status == 200
