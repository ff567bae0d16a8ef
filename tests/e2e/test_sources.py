"""An embedding model on real pods, with weights from a bucket."""

import pytest

from tests.rigs.encoders import assert_embeds, gguf_of
from tests.rigs.kube import resource
from tests.rigs.s3 import s3_server


@pytest.mark.parametrize("cached", [False, True])
def test_an_embedding_model_is_served_from_a_bucket(cairn, team, cached):
    with s3_server(team.node_address) as (variables, client):
        client.upload_file(str(gguf_of("embed")), "models", "minilm/model.gguf")
        team.apply(resource("Secret", "bucket", stringData=variables))
        model = {"source": "s3://models/minilm", "task": "embed", "contextLength": 256}
        model |= {"credentialsSecretRef": {"name": "bucket"}} | ({"cache": {"claimName": "models"}} if cached else {})
        team.deploy("embed", model=model)
        team.ready("embed")
    assert_embeds(cairn.url, cairn.key)
    assert team.condition("embed", "Degraded")["status"] == "False"
