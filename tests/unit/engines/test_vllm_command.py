"""What a user's flags can and cannot change in vLLM's command line."""

import subprocess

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


@pytest.mark.parametrize(
    ("help_text", "has_flag"),
    [("  --enable-prompt-token-ids", True), ("No group or arguments matching 'enable-prompt-token-ids'.", False)],
)
def test_the_flag_for_token_ids_goes_only_to_a_release_that_has_it(tmp_path, help_text, has_flag):
    (tmp_path / "vllm").write_text('#!/bin/sh\ncase $2 in --help=*) echo "$HELP";; *) printf "%s\\n" "$@";; esac')
    (tmp_path / "vllm").chmod(0o755)
    spec = {"engine": {"type": "vllm", "args": ["--x=a b; $HELP *"]}}
    command, _ = pod_process(ModelDeployment.model_validate(model_deployment("m", **spec)), "decode")
    words = subprocess.check_output(command, env={"PATH": f"{tmp_path}:/usr/bin:/bin", "HELP": help_text}, text=True)
    assert words.splitlines() == command[command.index("serve") :] + ["--enable-prompt-token-ids"] * has_flag
