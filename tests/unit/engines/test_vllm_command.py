"""What a user's flags can and cannot change in vLLM's command line."""

import pytest

from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.registry import runtime_of
from tests.rigs.kube import model_deployment
from tests.rigs.pod_process import pod_process


def with_flags(*flags):
    spec = {"engine": {"type": "vllm", "args": [*flags]}, "prefill": {}}
    return ModelDeployment.model_validate(model_deployment("m", **spec))


def test_a_recipes_scheduling_flags_do_not_undo_those_that_transfers_need():
    command, _ = pod_process(with_flags("--async-scheduling", "--scheduling-policy=fcfs"), "prefill")
    assert command[-2:] == ["--scheduling-policy=priority", "--no-async-scheduling"]


@pytest.mark.parametrize(("flag", "waits"), [("-asc=4", True), ("--api_server_count=2", True), ("--seed=1", False)])
def test_a_worker_with_several_api_processes_waits_until_it_is_idle(flag, waits):
    spec = with_flags(flag).spec
    assert bool(runtime_of(spec).before_stop(spec, "decode", 8000)) == waits


def test_a_flag_that_starts_like_an_unsafe_one_is_allowed():
    assert "--enable-custom-all-reduce" in pod_process(with_flags("--enable-custom-all-reduce"), "decode")[0]
