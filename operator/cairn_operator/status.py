"""The status of a ModelDeployment, with the Events that mark its changes, and of a Team."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import NamedTuple

from cairn_crds.model_deployment import ModelDeployment, Role
from cairn_crds.status import (
    AdapterStatus,
    Condition,
    KernelStatus,
    PoolStatus,
    Problem,
    ReasoningStatus,
    Status,
    TeamStatus,
)
from cairn_engines.registry import runtime_of
from cairn_engines.revision import revision
from cairn_engines.runtime import KERNELS_VARIABLE
from cairn_operator import naming
from cairn_operator.history import history
from cairn_operator.jobs import is_unpinned, reported_commit
from cairn_operator.observed import Observed
from cairn_operator.plan import Plan
from cairn_operator.workers import Worker, has_condition

_ABOUT_THE_MODEL = ("SecretMissing", "ClaimMissing", "DownloadFailed")
_MAX_PROBLEMS = 5
_NEVER_READY = ("NameTaken", "TooManyNames", "PreserveImpossible")
_MAX_MESSAGE = 4000


class ConditionState(NamedTuple):
    is_true: bool
    reason: str
    message: str


class Event(NamedTuple):
    type: str
    reason: str
    message: str


def derive_status(
    deployment: ModelDeployment, observed: Observed, plan: Plan, problems: Sequence[Problem], generation: int, now: str
) -> Status:
    target = revision(deployment)
    workers = [worker for worker in observed.workers if not worker.draining]
    progressing = _progressing(deployment, observed, plan, workers)
    states = {
        "Ready": _ready(deployment, observed, plan, workers, problems),
        "ModelReady": _model_ready(deployment, plan, workers, problems),
        "Progressing": progressing,
        "Degraded": _degraded(problems, progressing),
    }
    return Status(
        observed_generation=generation,
        conditions=_conditions(states, observed.status, generation, now),
        revision=target,
        serving_revisions=list(plan.step.serving),
        stable_revision=plan.step.stable,
        served_names=list(plan.names),
        model_commit=_commit(deployment, observed, plan),
        reasoning=_reasoning(observed, generation),
        adapters=[AdapterStatus(name=one.lora.name, path=one.lora.path) for one in plan.adapters],
        canary=observed.canary,
        history=history(observed),
        kernels=_kernels_in_use(workers),
        prefill=_pool(deployment, "prefill", workers) if deployment.spec.prefill else None,
        decode=_pool(deployment, "decode", workers),
    )


def unreadable_status(before: Status, cause: str, generation: int, now: str) -> Status:
    """The status for a spec that the API server took and this operator does not, as after a downgrade."""
    states = {
        "Ready": ConditionState(False, "InvalidSpec", cause),
        "Degraded": ConditionState(True, "InvalidSpec", cause),
    }
    conditions = _conditions(states, before, generation, now)
    return before.model_copy(update={"observed_generation": generation, "conditions": conditions})


def team_status(before: TeamStatus, keys: int, problems: Sequence[Problem], generation: int, now: str) -> TeamStatus:
    ready = ConditionState(True, "Active", f"Keys that count: {keys}.")
    if problems:
        messages = [problem.message for problem in problems[:_MAX_PROBLEMS]]
        ready = ConditionState(False, problems[0].reason, " ".join([*messages, ready.message]))
    conditions = _conditions({"Ready": ready}, before, generation, now)
    return TeamStatus(observed_generation=generation, conditions=conditions, keys=keys)


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def events(before: Status, after: Status) -> Iterator[Event]:
    was = {condition.type: condition for condition in before.conditions}
    for condition in after.conditions:
        earlier = was.get(condition.type)
        if condition.type == "Degraded":
            if condition.status == "True" and (earlier is None or earlier.message != condition.message):
                yield Event("Warning", condition.reason, condition.message)
        elif condition.type == "Ready" and earlier and earlier.status == condition.status == "True":
            continue  # Its reason follows Degraded, which has Events of its own.
        elif earlier is None or (earlier.status, earlier.reason) != (condition.status, condition.reason):
            if condition.status == "True" or (condition.type == "Progressing" and earlier):
                yield Event("Normal", condition.reason, condition.message)
            elif condition.type == "Ready" and earlier and earlier.status == "True":
                yield Event("Warning", "NotReady", condition.message)


def _ready(
    deployment: ModelDeployment, observed: Observed, plan: Plan, workers: Sequence[Worker], problems: Sequence[Problem]
) -> ConditionState:
    """Ready turns true when all the workers serve, and stays true while they can answer at all."""
    spec = deployment.spec
    for problem in problems:
        if problem.reason in _NEVER_READY:
            return ConditionState(False, *problem)
    needed = runtime_of(spec).needed_roles(spec)
    if spec.is_asleep:
        return ConditionState(False, "ScaledToZero", "It is idle, and its next request starts its workers.")
    if empty := [role for role in needed if not spec.replicas(role)]:
        return ConditionState(False, "ScaledToZero", f"spec.{empty[-1]}.replicas is 0.")
    serving = [worker for worker in workers if worker.ready and worker.revision in plan.step.serving]
    was_ready = any((one.type, one.status) == ("Ready", "True") for one in observed.status.conditions)
    complete = all(_count(serving, role) >= spec.replicas(role) for role in spec.roles)
    tally = f"Ready workers: {_tally(deployment, serving)}."
    preserves = spec.model.generates and spec.reasoning.history == "preserve"
    if complete and not (was_ready or problems or observed.policy) and preserves:
        return ConditionState(
            False, "Probing", "No router has found out yet whether the template can preserve reasoning."
        )
    published = all(problem.reason != "RedisUnavailable" for problem in problems)
    if (complete and published) or (was_ready and _can_answer(serving)):
        if problems:
            # The reason is all that `kubectl get` shows.
            return ConditionState(True, problems[0].reason, f"{tally} {problems[0].message}")
        return ConditionState(True, "Serving", tally)
    if problems:
        return ConditionState(False, *problems[0])
    downloading = plan.held and deployment.spec.model.cache
    return ConditionState(
        False, "Downloading" if downloading else "Checking" if plan.step.awaits_check else "Starting", tally
    )


def _model_ready(
    deployment: ModelDeployment, plan: Plan, workers: Sequence[Worker], problems: Sequence[Problem]
) -> ConditionState:
    source, download = deployment.spec.model.source, plan.job if deployment.spec.model.cache else None
    if download and has_condition(download, "Complete"):
        return ConditionState(True, "Downloaded", f"The cache holds {source}.")
    if any(worker.ready and worker.revision == revision(deployment) for worker in workers):
        if is_unpinned(deployment) and not plan.commit:
            cause = f"An earlier Cairn started this revision, so its pods may load different commits of {source}."
            return ConditionState(
                True, "Unpinned", f"{cause} Any new revision, such as a new podTemplate annotation, pins one."
            )
        return ConditionState(True, "Loaded", f"A worker has loaded {source}.")
    for problem in problems:
        if problem.reason in _ABOUT_THE_MODEL:
            return ConditionState(False, *problem)
    if download:
        return ConditionState(False, "Downloading", f"The Job {download['metadata']['name']} is to download {source}.")
    if plan.job:
        return ConditionState(
            False, "Resolving", f"The Job {plan.job['metadata']['name']} is to find the commit of {source}."
        )
    return ConditionState(False, "NotLoaded", f"No worker has loaded {source} yet.")


def _progressing(
    deployment: ModelDeployment, observed: Observed, plan: Plan, workers: Sequence[Worker]
) -> ConditionState:
    spec, target = deployment.spec, revision(deployment)
    updated = [worker for worker in workers if worker.ready and worker.revision == target]
    tally = f"Ready workers of revision {target}: {_tally(deployment, updated)}."
    if plan.held:
        return ConditionState(True, "Waiting", f"Revision {target} waits for its model, or for what Degraded names.")
    if plan.check and has_condition(plan.check, "Failed"):
        return ConditionState(True, "HeldBack", f"Revision {target} has not passed the check. Degraded says why.")
    if plan.check and plan.step.awaits_check:
        return ConditionState(
            True, "Checking", f"The Job {plan.check['metadata']['name']} is checking revision {target}."
        )
    if plan.step.canary and (canary := spec.rollout.canary):
        share = f"It gets {canary.percent}% of new conversations, until rollout.canary is 100 or removed."
        return ConditionState(True, "Canary", f"{tally} {share} See status.canary.")
    if any(revision != target for _, revision in plan.state.pools):
        return ConditionState(True, "RollingOut", tally)
    wanted = sum(spec.replicas(role) for role in spec.roles)
    if not len(observed.workers) == len(updated) == wanted or plan.scale:
        return ConditionState(True, "Scaling", tally)
    return ConditionState(False, "Complete", tally)


def _degraded(problems: Sequence[Problem], progressing: ConditionState) -> ConditionState:
    if not problems:
        message = f"No fault has shown so far. {progressing.message}" if progressing.is_true else "Nothing is wrong."
        return ConditionState(False, "Healthy", message)
    return ConditionState(True, problems[0].reason, " ".join(problem.message for problem in problems))


def _conditions(
    states: dict[str, ConditionState], before: Status | TeamStatus, generation: int, now: str
) -> list[Condition]:
    since = {(one.type, str(one.status)): one.last_transition_time for one in before.conditions}
    return [
        Condition(
            type=kind,
            status="True" if state.is_true else "False",
            reason=state.reason,
            message=state.message[:_MAX_MESSAGE],
            last_transition_time=since.get((kind, str(state.is_true)), now),
            observed_generation=generation,
        )
        for kind, state in states.items()
    ]


def _pool(deployment: ModelDeployment, role: Role, workers: Sequence[Worker]) -> PoolStatus:
    members = [worker for worker in workers if worker.role == role]
    return PoolStatus(
        replicas=len(members),
        ready_replicas=sum(worker.ready for worker in members),
        updated_replicas=sum(worker.revision == revision(deployment) for worker in members),
        desired_replicas=deployment.spec.replicas(role) if deployment.spec.is_autoscaled else None,
        selector=naming.as_text(naming.selector(deployment, role)),
    )


def _reasoning(observed: Observed, generation: int) -> ReasoningStatus | None:
    policy = observed.policy
    if policy is None:
        # Redis may have lost it for a moment.
        return observed.status.reasoning if observed.status.observed_generation == generation else None
    report: dict[str, object] = {"message": policy.summary}
    if behaviour := policy.behaviour(tools=True):
        settings = policy.settings({}, tools=True)
        report |= asdict(policy.keeps({}, tools=True))
        report["switches"] = [f"{switch.name}={json.dumps(settings[switch.name])}" for switch in behaviour.switches]
    return ReasoningStatus.model_validate(report)


def _commit(deployment: ModelDeployment, observed: Observed, plan: Plan) -> str:
    if deployment.spec.model.cache and plan.job and has_condition(plan.job, "Complete"):
        # A finished pod goes with its node.
        return reported_commit(observed, plan.job) or observed.status.model_commit
    return plan.commit or ""


def _can_answer(workers: Sequence[Worker]) -> bool:
    with_prefill = {worker.revision for worker in workers if worker.role == "prefill"}
    return any(one.role == "decode" and (not one.paired or one.revision in with_prefill) for one in workers)


def _count(workers: Sequence[Worker], role: Role) -> int:
    return sum(worker.role == role for worker in workers)


def _tally(deployment: ModelDeployment, workers: Sequence[Worker]) -> str:
    spec = deployment.spec
    return ", ".join(f"{_count(workers, role)} of {spec.replicas(role)} {role}" for role in spec.roles)


def _kernels_in_use(workers: Iterable[Worker]) -> list[KernelStatus]:
    """Read from the ready pods, which may run an earlier spec. A kernel that fails would have stopped its worker."""
    counts = Counter(
        name
        for worker in workers
        if worker.ready
        for container in worker.pods[0]["spec"]["containers"]
        for variable in container.get("env", ())
        if variable["name"] == KERNELS_VARIABLE
        for name in variable.get("value", "").split(",")
    )
    return [KernelStatus(name=name, workers=count) for name, count in sorted(counts.items()) if name]
