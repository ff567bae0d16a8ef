"""Troubles that a test cluster cannot be made to show."""

from datetime import UTC, datetime, timedelta

import pytest

from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.status import RevisionStatus, Status
from cairn_operator.installation import Installation
from cairn_operator.observed import Observed
from cairn_operator.plan import make_plan
from cairn_operator.problems import expects_workers, find_problems, waiting_for
from cairn_operator.render import render
from tests.rigs.kube import model_deployment

DEPLOYMENT = ModelDeployment.model_validate(model_deployment("m"))
WORKLOAD = render(DEPLOYMENT, Installation())[-1]


def pod(status=None, **metadata):
    template = WORKLOAD["spec"]["template"]
    return {
        "kind": "Pod",
        "metadata": template["metadata"] | {"name": "p", "namespace": "a", "uid": "1"} | metadata,
        "spec": template["spec"] | {"nodeName": "n1"},
        "status": {"podIP": "10.0.0.1"} | (status or {}),
    }


def look_at(pod, **more):
    observed = Observed([WORKLOAD], [pod], **more)
    plan = make_plan(DEPLOYMENT, observed, Installation(), "token")
    return plan, dict(find_problems(DEPLOYMENT, observed, plan))


@pytest.mark.parametrize(("minutes_late", "stuck"), [(-5, False), (0, False), (2, True)])
def test_a_pod_that_never_stops_is_named_and_holds_nothing_up(minutes_late, stuck):
    due = datetime.now(UTC) - timedelta(minutes=minutes_late)
    plan, problems = look_at(pod(deletionTimestamp=f"{due:%Y-%m-%dT%H:%M:%SZ}"))
    assert (plan.state.quiet, not plan.catalog_entry.workers, "n1" in problems.get("PodStuck", "")) == (stuck,) * 3


@pytest.mark.parametrize(("code", "reasons"), [(0, []), (1, ["CrashLoop"])])
def test_a_clean_restart_is_no_crash(code, reasons):
    container = {"name": "worker", "ready": False, "restartCount": 3, "lastState": {"terminated": {"exitCode": code}}}
    assert list(look_at(pod({"containerStatuses": [container]}))[1]) == reasons


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "fe80::1", "a.example/"])
def test_an_address_that_no_pod_can_have_makes_no_worker(address):
    assert look_at(pod({"podIP": address}))[0].catalog_entry.workers == ()


def test_a_namespace_that_may_own_no_more_names_is_told_so():
    plan, problems = look_at(pod(), taken_names={"m": None})
    assert (plan.catalog_entry, list(problems)) == (None, ["TooManyNames"])


@pytest.mark.parametrize(("mounted", "reasons"), [("False", ["CannotStart"]), ("True", [])])
def test_a_mount_is_reported_while_it_fails(mounted, reasons):
    warning = {"involvedObject": {"uid": "1"}, "reason": "FailedMount", "message": 'secret "s" not found'}
    starting = pod({"conditions": [{"type": "PodReadyToStartContainers", "status": mounted}]})
    assert list(look_at(starting, warnings=[warning])[1]) == reasons


@pytest.mark.parametrize(("has_run", "minutes", "expected"), [(True, 14, True), (True, 16, False), (False, 1, False)])
def test_a_model_that_has_run_waits_a_while_for_a_new_node(has_run, minutes, expected):
    made = datetime.now(UTC) - timedelta(minutes=minutes)
    unplaced = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}
    waiting = pod(unplaced, creationTimestamp=f"{made:%Y-%m-%dT%H:%M:%SZ}")
    del waiting["spec"]["nodeName"]
    status = Status(history=[RevisionStatus(revision="r", image="i")] * has_run)
    observed = Observed([WORKLOAD], [waiting], status, nodes=[])
    plan = make_plan(DEPLOYMENT, observed, Installation(), "token")
    problems = find_problems(DEPLOYMENT, observed, plan)
    assert [problem.reason for problem in problems] == ["NoBlackwellNode"]
    assert (
        expects_workers(DEPLOYMENT, observed, plan, problems) == (waiting_for(observed, plan) == "a node") == expected
    )


def test_a_workload_that_someone_scaled_to_billions_is_scaled_back():
    scaled = WORKLOAD | {"spec": WORKLOAD["spec"] | {"replicas": 2**31 - 1}}
    plan = make_plan(DEPLOYMENT, Observed([scaled], [pod()]), Installation(), "token")
    assert [pods for _, pods in plan.scale] == [1]
