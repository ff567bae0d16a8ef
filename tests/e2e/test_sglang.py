"""A real SGLang pair in pods. The rig's install comes on a claim, since an image of it would take gigabytes."""

from tests.rigs.agent import FRAME, Agent, words
from tests.rigs.kube import model_deployment, pod_of
from tests.rigs.services import ROOT
from tests.rigs.sglang.servers import sglang_manifest

RIG = "/rig"
SITE = f"{RIG}/.cache/sglang/venv/lib/python3.11/site-packages"
# The rig's own script needs its virtual environment where it was made, and keeps SGLang to loopback.
COMMAND = f"""#!/bin/bash
export PYTHONPATH={SITE} PYTHONPYCACHEPREFIX=/tmp/pyc UCX_NET_DEVICES=eth0
source {RIG}/tests/rigs/sglang/cpu.sh
exec python3 -c 'from sglang.cli.main import main; main()' "$1" "${{ON_A_CPU[@]}}" "${{@:2}}"
"""


def test_a_pair_answers_through_the_charts_router(cairn, team):
    program = team.claim("bin") / "sglang"
    program.write_text(COMMAND)
    program.chmod(0o755)
    parts = {"install": ".cache/sglang", "shim": "tests/rigs/sglang"}
    for name, folder in parts.items():
        team.claim(name, (ROOT / folder).resolve())
    paths = {name: f"{RIG}/{folder}" for name, folder in parts.items()} | {"bin": "/usr/local/sbin"}
    mounts = [{"name": name, "mountPath": path, "readOnly": True} for name, path in paths.items()]
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in paths]

    spec = sglang_manifest("dense")["spec"] | {"prefill": {"gpus": 0}, "decode": {"gpus": 0}}
    spec["model"]["source"] = f"file://{RIG}/.cache/sglang/models/dense"
    spec["engine"]["image"] = "localhost/cairn-ray-stand-in:test"
    spec["podTemplate"] = {"spec": {"containers": [{"name": "worker", "volumeMounts": mounts}], "volumes": volumes}}
    team.apply(model_deployment("scripted", **spec))
    team.ready(timeout_s=600)

    agent = Agent(cairn.url, words(600), headers={"authorization": f"Bearer {cairn.key}"})
    first = agent.say(call=True)
    assert [pod_of(name).split("-")[1] for name in (first.prefill_worker, first.worker)] == ["prefill", "decode"]
    step = agent.give_result(100)
    assert step.prompt_tokens - step.waited >= first.prompt_tokens - FRAME
    assert agent.messages[-1]["reasoning_content"].startswith("Let")
