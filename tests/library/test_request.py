import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from middleware import Refusal, Request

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


@given(st.lists(st.tuples(names, values), max_size=5), spaces, st.booleans())
def test_every_field_is_found_and_every_duplicate_refused(members, space, escaped):
    body = spell(members, space, escaped)
    if len(dict(members)) < len(members):
        with pytest.raises(Refusal, match="duplicate"):
            Request(body)
    else:
        request = Request(body)
        assert [(name, request.get(name)) for name in request] == members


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
