import pytest

from cairn_prompt.canonical import canonical_message


def calling(number):
    return canonical_message({"role": "assistant", "tool_calls": [{"function": {"arguments": f'{{"a": {number}}}'}}]})


@pytest.mark.parametrize(("written", "from_javascript"), [("1.0", "1"), ("1e20", str(10**20)), ("1e21", "1e+21")])
def test_a_number_is_the_same_after_a_javascript_client_has_spelled_it(written, from_javascript):
    assert calling(written) == calling(from_javascript)


def test_a_large_number_stays_short():
    assert len(calling("1e308")) < 100
