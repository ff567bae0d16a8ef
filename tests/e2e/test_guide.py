"""The Kubernetes guide's own commands, with real vLLM in pods. The rig's install comes on a claim."""

import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.rigs.encoders import folder_of
from tests.rigs.kube import resource
from tests.rigs.s3 import s3_server
from tests.rigs.services import ROOT
from tests.rigs.vllm.adapters import RANK, write_adapter
from tests.rigs.vllm.servers import MODELS

GUIDE = (ROOT / "docs/kubernetes.md").read_text().split("\n## ")[1]
_, MODELS_YAML, DEPLOY, ASK = re.findall(r"```\w+\n(.*?)```", GUIDE, re.DOTALL)
COMMAND = """#!/bin/bash
export PYTHONPATH=/rig/torchvision-overlay:/rig/venv/lib/python3.11/site-packages PYTHONPYCACHEPREFIX=/tmp/pyc
export VLLM_TARGET_DEVICE=cpu TORCH_COMPILE_DISABLE=1 VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1
export VLLM_CPU_KVCACHE_SPACE=1 GLOO_SOCKET_IFNAME=eth0
exec python3 -m vllm.entrypoints.cli.main "$@"
"""


def on_a_cpu(deployment):
    """Only what the test's node lacks is changed: GPUs, vLLM's image, and a route to Hugging Face."""
    spec, name = deployment["spec"], deployment["metadata"]["name"]
    paths = {"install": "/rig", "bin": "/usr/local/sbin"}
    mounts = [{"name": claim, "mountPath": path, "readOnly": True} for claim, path in paths.items()]
    volumes = [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in paths]
    spec["podTemplate"] = {"spec": {"containers": [{"name": "worker", "volumeMounts": mounts}], "volumes": volumes}}
    args = ["--enforce-eager", "--dtype=float32", *[f"--max-lora-rank={RANK}"] * (name == "chat")]
    spec |= {"decode": {"gpus": 0}, "engine": {"image": "localhost/cairn-ray-stand-in:test", "args": args}}
    spec["model"] |= {"source": f"s3://models/{name}", "credentialsSecretRef": {"name": "bucket"}, "contextLength": 256}
    for adapter in spec["model"].get("adapters", ()):
        adapter["source"] = f"s3://models/{adapter['name']}"
    return deployment


def test_two_teams_use_a_chat_model_an_adapter_and_embeddings_and_get_their_bill(cairn, team, tmp_path):
    program = team.claim("bin") / "vllm"
    program.write_text(COMMAND)
    program.chmod(0o755)
    team.claim("install", MODELS.parent.resolve())
    team.volume(size="100Gi")
    claim, *deployments = yaml.safe_load_all(MODELS_YAML)
    (tmp_path / "models.yaml").write_text(yaml.safe_dump_all([claim, *map(on_a_cpu, deployments)]))
    write_adapter(tmp_path / "sql")

    script = (DEPLOY + ASK).replace("-n models", f"-n {team.name}").replace("http://127.0.0.1:8000", cairn.url)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with s3_server(team.node_address) as (variables, client):
        for name, folder in {"chat": MODELS / "dense", "embed": folder_of("embed"), "sql": tmp_path / "sql"}.items():
            for file in filter(Path.is_file, folder.rglob("*")):
                client.upload_file(str(file), "models", f"{name}/{file.relative_to(folder)}")
        team.apply(resource("Secret", "bucket", stringData=variables))
        command = ["bash", "-euo", "pipefail", "-c", script.replace("60m", "7m")]
        try:
            ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        finally:
            cairn.system.kubectl("delete", "--ignore-not-found", "team/search", "team/data")
            cairn.system.kubectl("delete", "--ignore-not-found", "secret/search-keys", "secret/data-keys")
    assert ran.returncode == 0, ran.stdout + ran.stderr + team.kubectl("describe", "mdep,pods")
    billed = re.findall(r"^(search|data) +(\w+) +(\d+) ", ran.stdout, re.MULTILINE)
    assert sorted(billed) == [("data", "sql", "1"), ("search", "chat", "1"), ("search", "embed", "1")], ran.stdout
