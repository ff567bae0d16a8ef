"""An embedding model and a reranker."""

import os

from tests.rigs.encoders import assert_embeds, assert_refuses_a_long_text, assert_reranks, encoder_manifest
from tests.rigs.services import cairn_up
from tests.rigs.sglang.servers import BIN, STARTUP_S

ENGINE = {"type": "sglang"}


def test_the_models_give_their_own_values(monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    with cairn_up(encoder_manifest("embed", ENGINE), encoder_manifest("rerank", ENGINE), ready=False) as up:
        assert_embeds(up.wait_for("/readyz", STARTUP_S).url)
        assert_reranks(up.url)
        assert_refuses_a_long_text(up.url)
