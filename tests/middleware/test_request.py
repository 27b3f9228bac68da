"""A request's fields are found, edited and skimmed without touching its other bytes."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from middleware import Refusal, Request
from middleware.request import MAX_FIELDS, MAX_STRUCTURE, request_of

names = st.text('ab"\\é ,:{}', max_size=3)
values = st.recursive(
    st.none() | st.integers(-9, 99) | names,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=5,
)
spaces = st.sampled_from(["", " ", "\r\n\t"])


def spell(members, space, escaped):
    pairs = (
        f"{space}:{space}".join(json.dumps(part, ensure_ascii=escaped) for part in pair) for pair in members
    )
    return f"{space}{{{space}{f'{space},'.join(pairs)}{space}}}{space}".encode()


@pytest.mark.slow
@given(st.lists(st.tuples(names, values), max_size=5), spaces, st.booleans())
def test_every_field_is_found_and_every_duplicate_refused(members, space, escaped):
    body = spell(members, space, escaped)
    if len(dict(members)) < len(members):
        with pytest.raises(Refusal, match="duplicate"):
            Request(body)
    else:
        request = Request(body)
        assert [(name, request.get(name)) for name in request] == members


@pytest.mark.slow
@given(st.dictionaries(names, values, max_size=4), st.dictionaries(names, values, max_size=3), names, spaces)
def test_an_edit_changes_only_its_fields(fields, edits, removed, space):
    original = Request(spell(fields.items(), space, True))
    edited = original.replace(**edits)
    assert list(json.loads(edited.body).items()) == list((fields | edits).items())
    assert {name: edited.get(name) for name in edited} == fields | edits
    assert all(edited.raw(name) == original.raw(name) for name in fields if name not in edits)
    assert json.loads(edited.without(removed).body) == {
        k: v for k, v in (fields | edits).items() if k != removed
    }


@pytest.mark.slow
@given(
    st.dictionaries(st.text("ab_", min_size=1, max_size=2), values, min_size=1, max_size=4), spaces, st.data()
)
@settings(max_examples=1000)
def test_skimming_agrees_with_the_constructor_or_declines(fields, space, data):
    body = spell(fields.items(), space, False)
    assert [(name, Request.skimmed(body, {}).raw(name)) for name in fields] == [
        (name, Request(body).raw(name)) for name in fields
    ]
    at = data.draw(st.integers(0, len(body)))
    spoiled = (
        body[:at]
        + data.draw(st.sampled_from([b"", b",", b"{", b"}", b'"', b"1", b"\x0b", b',"a":1']))
        + body[at:][1:]
    )
    try:
        skimmed = Request.skimmed(spoiled, {})
    except Refusal:
        skimmed = None
    if skimmed is not None:
        assert [(name, skimmed.raw(name)) for name in skimmed] == [
            (name, Request(spoiled).raw(name)) for name in Request(spoiled)
        ]


def test_only_the_half_emoji_is_replaced():
    request = Request(json.dumps({"a": "😀 \ud83d \\ud83d \ude00😀"}).encode())
    assert request.get("a") == "😀 \ufffd \\ud83d \ufffd😀"


@pytest.mark.parametrize(
    "fields",
    [{}, {"a": None}, {'é"': "😀\n", "b": [1.5, {"c": {}}], "": "x" * 600_000}, {'é"': "😀\n", "b": [{}]}],
)
def test_a_request_made_of_fields_is_the_one_that_their_json_gives(fields):
    made = request_of(fields)
    read = Request(msgspec.json.encode(fields))
    assert made.body == read.body
    assert [(name, made.raw(name)) for name in made] == [(name, read.raw(name)) for name in read]


def test_a_request_made_of_fields_keeps_to_the_bounds():
    with pytest.raises(Refusal, match="too many JSON values"):
        request_of({"a": [[]] * MAX_STRUCTURE})
    with pytest.raises(Refusal, match="top-level fields"):
        request_of(dict.fromkeys(map(str, range(MAX_FIELDS + 1))))
