"""The estimate of a prompt, before a provider has counted it."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gateway import dialects

fields = st.sampled_from(
    ["content", "output", "file", "source", "type", "data", "signature", "reasoning_details"]
)
values = st.recursive(
    st.sampled_from([1e15, None, "base64", "é" * 40, "x" * 400]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(fields, inner, max_size=4),
    max_leaves=20,
)


@pytest.mark.slow
@pytest.mark.parametrize("dialect", [dialects.CHAT, dialects.MESSAGES, dialects.RESPONSES])
@given(st.lists(st.dictionaries(fields, values), max_size=3))
@example([{"file": [1e15] * 20_000}])
def test_no_part_can_take_away_from_the_text_beside_it(dialect, parts):
    text = "word" * 10_000
    prompt = [{"role": "user", "content": text}, {"role": "user", "content": parts}]
    body = json.dumps({"messages": prompt, "input": prompt}).replace("1000000000000000.0", "1e15").encode()
    request, in_one_pass = dialect.estimator.read(body)
    assert dialect.estimator.estimate(request) >= 20_000
    assert in_one_pass in (None, dialect.estimator.estimate(request))


def test_an_ordinary_large_body_is_read_in_one_pass():
    body = json.dumps(
        {"messages": [{"content": "word" * 10_000}], "model": "m", "tools": [{}], "top_p": 0.5}
    ).encode()
    assert dialects.CHAT.estimator.read(body)[1] == -(-len(body) // 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dialect", dialects.CONVERSATION_DIALECTS.values(), ids=dialects.CONVERSATION_DIALECTS
)
def test_threads_that_estimate_at_once_do_not_count_each_others_images(dialect):
    def estimate(images):
        content = [{"image_url": "x" * 400}] * images
        body = json.dumps({dialect.history_field: [{"content": content}], "model": "m"}).encode()
        request, in_one_pass = dialect.estimator.read(body)
        return in_one_pass, dialect.estimator.estimate(request)

    counts = [10, 300, 20, 400] * 20
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            at_once = list(threads.map(estimate, counts))
    finally:
        sys.setswitchinterval(usual)
    assert at_once == [estimate(images) for images in counts]
