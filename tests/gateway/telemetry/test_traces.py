"""Spans as a collector gets them, over OTLP."""

import subprocess
import sys

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import wire
from tests.support.agents import calls, hosting, says
from tests.support.gateway import NO_RETRY
from tests.support.mcp_client import connected
from tests.support.oversight import SECRET
from tests.support.provider import Provider, answer, reply

pytestmark = pytest.mark.usefixtures("agent_setup")

TRACE, PARENT = "ab" * 16, "cd" * 8
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


@pytest.fixture
async def collector(start):
    async def spans():
        await start.stop()  # which exports what is left
        batches = (ExportTraceServiceRequest.FromString(each.body) for each in running.seen)
        return [
            span for batch in batches for each in batch.resource_spans for span in each.scope_spans[0].spans
        ]

    async with Provider().running() as running:
        running.otherwise, running.spans = reply(b""), spans
        running.stack = lambda **options: [{"otel": {"endpoint": running.url[:-3], **options}}, *NO_RETRY]
        yield running


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@pytest.mark.slow
async def test_a_turn_its_model_calls_and_its_tools_are_one_trace_that_goes_on_outside(
    start, provider, collector
):
    async with Provider().running() as service:
        service.otherwise = reply(b"a private result")
        config = hosting({"lookup": {"python": None, "http": service.url}})
        gateway = await start(**config, stack=collector.stack(headers={"x-token": "t"}))
        provider.will(
            calls(("lookup", {"q": "private"}), counts=wire.Counts(10, 20, read=100)), says("Private.")
        )
        await gateway.send("/v1/agents/helper/turns", {"input": "private", "session": "s"}, headers=TRACED)
    first, tool, second, turn = spans = await collector.spans()
    assert [each.name for each in spans] == ["chat m", "execute_tool lookup", "chat m", "invoke_agent helper"]
    assert {each.trace_id.hex() for each in spans} == {TRACE}
    assert [each.parent_span_id.hex() for each in spans] == [turn.span_id.hex()] * 3 + [PARENT]
    for seen, span in zip((*provider.seen, *service.seen), (first, second, tool), strict=True):
        assert seen.headers["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
    expected = {"operation.name": "chat", "provider.name": "p", "request.model": "m", "conversation.id": "s"}
    expected |= {"usage.input_tokens": 110, "usage.cache_read.input_tokens": 100, "usage.output_tokens": 20}
    assert {name: attributes(first)[f"gen_ai.{name}"] for name in expected} == expected
    assert (collector.seen[0].target, collector.seen[0].headers["x-token"]) == ("/v1/traces", "t")
    assert not any(b"private" in each.body.lower() for each in collector.seen)


@pytest.mark.parametrize("dialect", wire.DIALECTS)
@pytest.mark.parametrize("streams", [False, True])
async def test_texts_are_recorded_when_asked_for_and_secrets_never(
    start, provider, collector, dialect, streams
):
    gateway = await start(stack=collector.stack(content=True))
    provider.will(answer(words=["It is ", SECRET[:9], SECRET[9:]]))
    await gateway.call(dialect, prompt=f"Is it {SECRET}?", stream=streams)
    (span,) = map(attributes, await collector.spans())
    assert '"content":"Is it [REDACTED]?"' in span["gen_ai.input.messages"]
    assert '"content":"It is [REDACTED]"' in span["gen_ai.output.messages"]


async def test_a_failure_is_named_and_a_callers_choice_to_sample_is_kept(start, provider, collector):
    gateway = await start(**hosting({"add": {}}, team={"tools": ["add"]}), stack=collector.stack(sample=0))
    provider.will(answer(), reply({"error": {"message": "private"}}, 400))
    await gateway.call()
    await gateway.call(headers=TRACED)
    async with connected(gateway, event_hooks={"request": [add_traceparent]}) as client:
        await client.call_tool("add", {"a": 1})
    failed, tool = await collector.spans()
    assert (failed.status.code, failed.status.message, attributes(failed)["error.type"]) == (
        2,
        "",
        "upstream_error",
    )
    assert (tool.name, tool.parent_span_id.hex()) == ("execute_tool add", PARENT)


async def add_traceparent(request):
    request.headers.update(TRACED)


@pytest.mark.slow
def test_without_the_layer_the_sdk_is_not_even_imported(write_config):
    script = (
        "import sys; from gateway.cli import main; main(sys.argv[1:]); print('opentelemetry' in sys.modules)"
    )
    ran = subprocess.run(
        [sys.executable, "-c", script, "check", "-c", write_config()], capture_output=True, env={}
    )
    assert ran.stdout.split()[-1] == b"False"


async def test_a_tools_name_that_a_model_made_up_is_in_no_span(start, provider, collector):
    gateway = await start(**hosting(), stack=collector.stack())
    provider.will(calls(("my_private_words", {})))
    await gateway.send("/v1/agents/helper/turns", {"input": "Hi"})
    spans = await collector.spans()
    assert "execute_tool unknown" in [span.name for span in spans]
    assert "private" not in str(spans)


@pytest.mark.parametrize(
    ("options", "dialect", "expected"),
    [
        ({"preset": "anthropic", "dialects": ["messages"]}, "chat", "anthropic"),
        ({"preset": "openai"}, "responses", "openai"),
        ({"preset": "azure"}, "chat", "azure.ai.openai"),
        ({"preset": "vllm"}, "messages", "vllm"),
        ({}, "messages", "anthropic"),
    ],
)
async def test_a_provider_has_the_conventions_name(start, collector, options, dialect, expected):
    gateway = await start(stack=collector.stack(), provider=options)
    await gateway.call(dialect)
    (span,) = map(attributes, await collector.spans())
    assert (span["gen_ai.provider.name"], span["scallion.provider"]) == (expected, "p")


@pytest.mark.parametrize(("options", "name"), [({}, "outer"), ({"service_name": "own"}, "own")])
async def test_the_environment_describes_the_resource(start, collector, monkeypatch, options, name):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=outer,cloud.region=eu%20west")
    await (await start(stack=collector.stack(**options))).call()
    await collector.spans()
    resource = attributes(
        ExportTraceServiceRequest.FromString(collector.seen[0].body).resource_spans[0].resource
    )
    assert (resource["service.name"], resource["cloud.region"]) == (name, "eu west")
