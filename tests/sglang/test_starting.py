"""The command line, `cairn up` and `cairn check`."""

import json
import os
import subprocess

import pytest
import requests

from cairn_crds.manifest import load_manifest
from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.runtime import HEAD_HOST, NODE_RANK
from tests.integration.bench.test_check import check
from tests.rigs.agent import sdk
from tests.rigs.kube import model_deployment
from tests.rigs.pod_process import pod_process
from tests.rigs.services import ROOT, cairn_up, eventually
from tests.rigs.sglang.servers import BIN, SGLANG, STARTUP_S, sglang_manifest

_PARSE = """
import argparse, json, sys
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
print(json.dumps([vars(parser.parse_args(flags)) for flags in json.load(sys.stdin)], default=str))
"""


def parsed_by_sglang(deployments):
    commands = [pod_process(one, role)[0] for one in deployments for role in one.spec.roles]
    flags = json.dumps([command[command.index("serve") + 1 :] for command in commands])
    flags = flags.replace(NODE_RANK, "1").replace(HEAD_HOST, "head")
    result = subprocess.run([SGLANG, "python", "-c", _PARSE], input=flags, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.smoke
def test_sglangs_parser_accepts_every_example_and_every_field():
    examples = [one for file in ROOT.glob("examples/*.yaml") for one in load_manifest(file).deployments]
    examples = [one for one in examples if one.spec.engine.type == "sglang"]
    wide = {"nodes": 2, "gpus": 4, "parallelism": {"data": 4, "expert": True}}
    spec = {"engine": {"type": "sglang"}, "prefill": wide, "checkpoints": {"capacityPerWorker": "800G"}}
    *others, prefill, decode = parsed_by_sglang(
        [*examples, ModelDeployment.model_validate(model_deployment("m", **spec))]
    )
    assert len(others) >= 4
    expected = {"tp_size": 8, "attn_dp_size": 4, "ep_size": 8, "pp_size": 1, "nnodes": 2, "node_rank": 1}
    expected |= {"disaggregation_mode": "prefill", "enable_hierarchical_cache": True, "hicache_size": 100}
    assert {name: prefill[name] for name in expected} == expected
    assert (decode["disaggregation_mode"], decode["enable_hierarchical_cache"]) == ("decode", False)


def test_smollm2_passes_the_check_through_a_pair_that_cairn_up_started(monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    with cairn_up(sglang_manifest("smollm2"), ready=False) as up:
        status, probes = check(up.wait_for("/readyz", STARTUP_S).url, 1000, model="scripted")
        assert (status, probes["failed"]) == (0, {})
        assert {"recall-500", "recall-1k", "cached", "policy"} <= set(probes["passed"])

        assert {requests.get(f"{worker['url']}/server_info").status_code for worker in up.workers()} == {401}
        assert not any(up.worker_token in " ".join(one.cmdline()) for one in up.process.children(recursive=True))

        # It comes back on the same bootstrap port, sooner than a decode server would by default find it gone.
        prefill = up.child("--disaggregation-mode=prefill")
        for process in [*prefill.children(recursive=True), prefill]:
            process.kill()
        eventually(lambda: any(worker.get("restarts") and worker["ready"] for worker in up.workers()), STARTUP_S)
        assert sdk(up.url).completions.create(model="scripted", prompt="Hello", max_tokens=2, timeout=15).choices
