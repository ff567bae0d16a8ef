"""`rollout.check`, on real pods and a real model."""

import shutil

import openai
import pytest

from tests.rigs.agent import sdk
from tests.rigs.kube import names, pod_of, soon
from tests.rigs.smollm2 import FORGETFUL_TEMPLATE, smollm2_gguf

CHECK_S = 600


def test_a_revision_whose_template_loses_history_is_held_back_while_the_old_one_serves(cairn, team):
    def worker_of_a_request():
        completions = sdk(cairn.url, cairn.key).chat.completions.with_raw_response
        reply = completions.create(model="smol", messages=[{"role": "user", "content": "Hello"}], max_tokens=1)
        return pod_of(reply.headers["x-cairn-worker"])

    shutil.copyfile(smollm2_gguf(), team.claim("weights") / "smollm2.gguf")
    model = {"source": "pvc://weights/smollm2.gguf", "contextLength": 2048, "maxWaitForWorker": "1s"}
    team.deploy("smol", model=model, rollout={"check": {"enabled": True, "tokenLimit": 500}})
    team.condition("smol", "Ready", reason="Checking")
    with pytest.raises(openai.InternalServerError, match="a new revision to pass its check"):
        worker_of_a_request()
    first = team.settled("smol", CHECK_S)
    [job], [old] = names(team.list("jobs")), names(team.pods("smol", role="decode"))
    log = team.kubectl("logs", f"job/{job}")
    assert {"recall-500", "cached", "policy"} <= {row.split()[0] for row in log.splitlines() if " passed  " in row}, log

    def failure():
        assert worker_of_a_request() == old
        conditions = team.status("smol")["conditions"]
        return next((one["message"] for one in conditions if one["reason"] == "CheckFailed"), None)

    team.patch("smol", model={"chatTemplate": FORGETFUL_TEMPLATE})
    team.condition("smol", "Progressing", reason="Checking")
    cairn.system.kubectl("delete", "pods", "--selector=app.kubernetes.io/component=operator", "--force")
    message = soon(failure, CHECK_S)
    print(log, message)
    assert "failed the check: recall-500" in message
    team.condition("smol", "Ready", status="True")
    soon(lambda: names(team.pods("smol", role="decode")) == [old])
    assert (team.status("smol")["servingRevisions"], worker_of_a_request()) == ([first], old)

    team.patch("smol", model={"chatTemplate": None})
    assert team.settled("smol") == first
    team.condition("smol", "Degraded", status="False")
    assert (team.list("jobs"), worker_of_a_request()) == ([], old)
