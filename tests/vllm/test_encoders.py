"""An embedding model and a reranker."""

import pytest

from tests.rigs.encoders import assert_embeds, assert_refuses_a_long_text, assert_reranks, encoder_manifest
from tests.rigs.services import cairn_up
from tests.rigs.vllm.servers import STARTUP_S

ENGINE = {"type": "vllm", "args": ["--enforce-eager", "--dtype=float32"]}


@pytest.mark.usefixtures("vllm_on_path")
def test_the_models_give_their_own_values():
    with cairn_up(encoder_manifest("embed", ENGINE), encoder_manifest("rerank", ENGINE), ready=False) as up:
        assert_embeds(up.wait_for("/readyz", STARTUP_S).url)
        assert_reranks(up.url)
        assert_refuses_a_long_text(up.url)
