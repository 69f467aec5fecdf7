import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guiderail import limits
from guiderail.errors import RequestError
from guiderail.parsers.dialects import client_json as json_text
from guiderail.parsers.dialects.client_json import mend, mend_escapes, parse_json
from guiderail.parsers.dialects.custom_input import CustomInput

awkward = st.text(st.sampled_from('\\"[]{},u\n\0é😀\ud83d\ude00d8'), max_size=12)
seeded = settings(derandomize=True, deadline=None)


@seeded
@given(awkward)
def test_depth_is_counted_outside_strings(text):
    value = [text]
    for level in range(limits.NESTING - 1):
        value = [value] if level % 2 else {"key": value}
    assert json.dumps(mend(text)) in json.dumps(parse_json(json.dumps(value).encode()))
    with pytest.raises(RequestError, match="128 levels of nesting"):
        parse_json(json.dumps([text, value]).encode())


@pytest.mark.parametrize("opening", [b"[", b'{"a":'])
def test_a_depth_that_the_decoder_gives_up_on_is_refused_alike(opening):
    with pytest.raises(RequestError, match="128 levels of nesting"):
        parse_json(opening * 300_000)


@seeded
@given(awkward, st.integers(1, 9))
def test_counts_are_taken_outside_strings_wherever_the_text_is_sliced(text, slice_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_SLICE_BYTES", slice_bytes)
        patch.setattr(limits, "JSON_CONTAINERS", 3)
        patch.setattr(limits, "JSON_VALUES", 4)
        assert parse_json(json.dumps([text, [], {}, text]).encode())[0] == mend(text)
        with pytest.raises(RequestError, match="3 arrays and objects"):
            parse_json(json.dumps([text, [], [{}]]).encode())
        with pytest.raises(RequestError, match="4 JSON values"):
            parse_json(json.dumps([text, 1, 2, 3, text]).encode())


def test_a_lone_surrogate_is_replaced_and_a_pair_is_kept():
    raw = rb'{"\ud83d": ["\ud83d\ude00 \uDE00 \\ud83d"]}'
    assert parse_json(raw) == {"\ufffd": ["😀 \ufffd \\ud83d"]}


@seeded
@given(st.lists(st.sampled_from([r"\ud83d", r"\uDE00", r"\\", r"\n", "ud83d", "ude00", "a"])))
def test_mending_escapes_equals_mending_what_they_spell(pieces):
    text = f'"{"".join(pieces)}"'
    assert json.loads(mend_escapes(text)) == mend(json.loads(text))


def test_key_order_large_integers_and_a_byte_order_mark():
    parsed = parse_json(b'\xef\xbb\xbf{"b": 100000000000000000000001, "a": 1}')
    assert list(parsed.items()) == [("b", 10**23 + 1), ("a", 1)]


@pytest.mark.parametrize(
    "raw", [b"", b"NaN", b"[-Infinity]", b"1e999", b"9" * 5000, b'"\xff"', b"]"]
)
def test_what_is_not_json_is_refused(raw):
    with pytest.raises(RequestError, match="not valid JSON"):
        parse_json(raw)


@seeded
@given(awkward, st.integers(1, 7), st.booleans())
def test_a_custom_tools_input_is_the_same_in_any_pieces(text, size, escaped):
    arguments = json.dumps({"input": text if escaped else mend(text)}, ensure_ascii=escaped)
    reader = CustomInput()
    pieces = [reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert "".join(pieces) == mend(text)
    assert reader.finish(complete=True) == ""
