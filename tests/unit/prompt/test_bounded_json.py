import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cairn_prompt import bounded_json
from cairn_prompt.bounded_json import MAX_DEPTH, MAX_ITEMS, TooLarge, decode, memory_bytes

AWKWARD = st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", '"', "ud83d", "ude00", ",", "[", ":", "é"])).map("".join)
DOCUMENTS = st.recursive(
    st.integers(0, 9) | AWKWARD, lambda inner: st.lists(inner, min_size=1) | st.dictionaries(AWKWARD, inner, min_size=1)
)


def items(document):
    if isinstance(document, dict):
        return 1 + sum(1 + items(value) for value in document.values())
    return 1 + sum(map(items, document)) if isinstance(document, list) else 1


@settings(derandomize=True, max_examples=300)
@given(AWKWARD)
def test_halves_of_pairs_are_replaced_and_all_else_is_kept(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert decode(json.dumps(text).encode()) == expected


@settings(derandomize=True, deadline=None)
@given(DOCUMENTS)
def test_items_are_counted_whatever_the_strings_hold(document):
    raw = json.dumps([document, 0]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bounded_json, "MAX_ITEMS", 2 * (items(document) + 1))
        bounded_json.check_items([raw, raw])
        with pytest.raises(TooLarge):
            bounded_json.check_items([raw, raw, b"[0]"])


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
@pytest.mark.parametrize("core", ["[]", "{}", "[1]"])
def test_the_limit_on_depth_is_exact(opening, closing, core):
    def nested(depth):
        return (opening * (depth - 1) + core + closing * (depth - 1)).encode()

    assert decode(nested(MAX_DEPTH))
    with pytest.raises(ValueError, match="nested more than 128 deep"):
        decode(nested(MAX_DEPTH + 1))


def test_a_million_token_ids_and_a_text_full_of_commas_fit():
    assert len(decode(json.dumps([100_000] * 2**20).encode())) == 2**20
    assert decode(json.dumps('\\",[' * MAX_ITEMS).encode())
    with pytest.raises(TooLarge):
        decode(json.dumps([0] * (MAX_ITEMS + 1)).encode())


def test_a_documents_size_in_memory_counts_its_keys():
    assert memory_bytes([{"a": {"k" * 100_000: 1}}]) > 100_000


@given(st.dictionaries(st.text(), st.lists(st.text())))
def test_a_document_takes_no_more_than_was_counted_once_it_has_been_sent(given_document):
    document = decode(json.dumps(given_document).encode())
    counted = memory_bytes(document)
    msgspec.json.encode(document)
    assert memory_bytes(document) == counted


def test_json_that_is_kept_as_text_is_counted():
    assert memory_bytes({"a": [msgspec.Raw(b"1" * 100_000)]}) > 100_000


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_float_keeps_its_value(number):
    assert decode(json.dumps(number).encode()) == number


def test_one_that_is_out_of_range_is_refused():
    with pytest.raises(ValueError, match="out of range"):
        decode(b"[1e999]")
