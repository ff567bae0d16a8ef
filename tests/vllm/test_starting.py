"""The command line, `cairn up`, and servers that someone else started."""

import json
import subprocess

import psutil
import pytest

from cairn_crds.manifest import load_manifest
from cairn_crds.model_deployment import ModelDeployment
from tests.rigs.agent import FRAME, Agent, words
from tests.rigs.kube import model_deployment
from tests.rigs.services import ROOT, cairn_up, eventually
from tests.rigs.vllm.agent import ROUNDING, cold, distance, probe, waited
from tests.rigs.vllm.servers import BIN, STARTUP_S, UNIT, pod_process, route_over, settled, vllm_manifest, vllm_servers


def parsed_by_vllm(commands):
    arguments = [command[command.index("serve") :] for command in commands]
    check = [BIN / "vllm", "python", "-m", "tests.rigs.vllm.check_arguments"]
    result = subprocess.run(check, input=json.dumps(arguments), text=True, capture_output=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.smoke
def test_vllms_parser_accepts_every_example():
    deployments = [one for file in ROOT.glob("examples/*.yaml") for one in load_manifest(file).deployments]
    commands = [
        pod_process(one, role)[0] for one in deployments if one.spec.engine.type == "vllm" for role in one.spec.roles
    ]
    assert len(parsed_by_vllm(commands)) >= 5


def test_vllms_classes_keep_nixl_beside_offload():
    def command(role, **spec):
        resource = model_deployment("flash", checkpoints={"capacityPerWorker": "64Gi"}, **spec)
        return pod_process(ModelDeployment.model_validate(resource), role)[0]

    offload = ["OffloadingConnector", "kv_both", 64 * 2**30]
    assert parsed_by_vllm([command("prefill", prefill={}), command("decode", prefill={}), command("decode")]) == [
        [["NixlConnector", "kv_producer", None], offload],
        [["NixlConnector", "kv_consumer", None], offload],
        [offload],
    ]


@pytest.mark.usefixtures("vllm_on_path")
def test_cairn_up_serves_with_vllm_and_a_lost_prefill_worker_costs_only_time():
    with cairn_up(vllm_manifest("hybrid"), ready=False) as up:
        agent = Agent(up.wait_for("/readyz", STARTUP_S).url, words(1200))
        assert agent.say().prefill_worker == "scripted-prefill-0"
        processes = up.process.children(recursive=True)

        prefill = up.child("kv_producer")
        orphans = prefill.children(recursive=True)
        prefill.kill()
        agent.messages.append({"role": "user", "content": words(1200)})
        assert distance(probe(agent), cold(agent)) < ROUNDING
        eventually(lambda: not any(map(is_alive, orphans)))
        processes += eventually(lambda: up.child("kv_producer")).children(recursive=True)
    eventually(lambda: not any(map(is_alive, processes)), timeout_s=10)


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.usefixtures("vllm_on_path")
def test_cairn_up_says_why_vllm_did_not_start():
    with cairn_up(vllm_manifest("hybrid", prefill=None, decode={"args": ["--no-such-flag"]}), ready=False) as up:
        assert up.process.wait(STARTUP_S) == 1
        assert "unrecognized arguments: --no-such-flag" in up.output


def test_stock_servers_with_no_render_route_and_with_bidirectional_transfer():
    def as_a_recipe_has_it(arguments):
        ours = ("--enable-scale-out", "--enable-tokenizer-info", "--scheduling-policy", "--no-async")
        bidirectional = ',"kv_connector_extra_config":{"bidirectional_kv_xfer":true}}'
        kept = [word for word in arguments if not word.startswith(ours)]
        return [word[:-1] + bidirectional if word.startswith("--kv-transfer-config") else word for word in kept]

    with (
        vllm_servers("hybrid", "prefill", "decode", amend=as_a_recipe_has_it) as (prefill, decode),
        route_over([decode], [prefill]) as router,
    ):
        agent = Agent(router.url, words(1200))
        assert agent.say(call=True).prefill_worker
        assert agent.give_result(1200).prefill_worker
        # Decode would pin these replies' blocks for 480 s.
        eventually(lambda: not decode.metric("kv_cache_usage_perc"))
        settled(prefill, decode)
        agent.messages.append({"role": "user", "content": words(40)})
        response = probe(agent)
        assert waited(response) <= 40 + FRAME + UNIT
        assert distance(response, cold(agent)) < ROUNDING
