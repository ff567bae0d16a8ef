"""The lengths that a SGLang server, or a pair of them, takes."""

import pytest

from cairn_engines.client import ServerError
from cairn_engines.sglang.prompt import fitted, text_bytes
from cairn_engines.sglang.state import Settings

PREFILL = Settings(max_req_len=16384, max_req_input_len=16378)
SPECULATING_DECODE = Settings(max_req_len=4096, max_req_input_len=4086)
PAIR = PREFILL.within(SPECULATING_DECODE)


@pytest.mark.parametrize(("asked", "sent"), [(3000, 3000), (3095, 3086), (8000, 3086)])
def test_output_is_fitted_to_the_smaller_half_of_a_pair(asked, sent):
    for body in ({"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}]}):
        assert fitted(body | {"max_tokens": asked}, 1000, PAIR)["max_tokens"] == sent


def test_a_prompt_must_fit_both_halves():
    with pytest.raises(ServerError, match=r"4,?086"):
        fitted({"prompt": "a"}, 5000, PAIR)


def test_an_image_is_not_counted_as_text():
    parts = [{"type": "image_url", "image_url": {"url": "A" * 10_000}}, {"type": "text", "text": "a" * 1000}]
    assert 1000 < text_bytes({"messages": [{"role": "user", "content": parts}]}) < 1100
