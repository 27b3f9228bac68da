"""The framer and the meter of each dialect, at every split offset."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway import dialects
from gateway.dialects import sse
from gateway.dialects.common.meter import Kind
from middleware import Request, Usage
from tests.support import wire


def frame(pieces):
    framer = sse.Framer()
    events = [event for piece in pieces for event in framer.feed(piece)]
    assert b"".join(events) + framer.rest == b"".join(pieces)
    return events


@pytest.mark.slow
@pytest.mark.parametrize("dialect", [dialects.CHAT, dialects.RESPONSES, dialects.MESSAGES], ids=wire.DIALECTS)
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_a_stream_reads_the_same_at_every_split(dialect, ending):
    sent = wire.events(dialect.name, wire.Counts(10, 20, 2000, 500))
    sent = [event.replace(b"\n", ending) for event in [b"\xef\xbb\xbf" + sent[0], b": ping\n\n", *sent[1:]]]
    data, request = b"".join(sent), Request(b'{"model": "m"}')
    splits = [[data[:at], data[at:]] for at in range(len(data) + 1)]
    for pieces in [*splits, [bytes([byte]) for byte in data]]:
        assert frame(pieces) == sent
    _, meter = dialect.prepare(request, dialect.params(request))
    kinds = [meter.event(name, data) for name, data in map(sse.parse, sent) if data]
    assert kinds == [Kind.CONTENT] * (len(sent) - 2) + [Kind.LAST]
    assert (meter.usage, meter.text_bytes) == (Usage(10, 20, 2000, 500), len(wire.TEXT.encode()))


def by_the_standard(data):
    """Line by line, as the HTML standard reads an event stream."""
    found, lines = [], []
    for line in data.splitlines():
        if not line:
            found += [b"\n".join(lines)] if lines else []
            lines = []
        elif line.startswith(b"data:"):
            lines.append(line[5:])
    return found


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(
            st.sampled_from([b"data:1", b"data:22", b":c", b""]), st.sampled_from([b"\n", b"\r", b"\r\n"])
        )
    ),
    st.integers(1, 9),
)
def test_mixed_endings_are_read_as_the_standard_says(lines, size):
    data = b"".join(line + ending for line, ending in lines) + b":end\n\n"
    cuts = [[data[:at], data[at:]] for at in range(len(data))]
    for pieces in [*cuts, [data[at : at + size] for at in range(0, len(data), size)]]:
        assert [found for _, found in map(sse.parse, frame(pieces)) if found] == by_the_standard(data)
