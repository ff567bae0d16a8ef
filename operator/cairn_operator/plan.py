"""From a ModelDeployment and what is there, to what should change. Nothing here does I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from cairn_crds.model_deployment import ROLES, ModelDeployment
from cairn_engines.revision import revision
from cairn_operator import objects
from cairn_operator.adapters import PlannedAdapter, plan_adapters
from cairn_operator.history import remembered
from cairn_operator.installation import Installation
from cairn_operator.jobs import check_job, download_job, pinned_commit, resolve_job
from cairn_operator.naming import Object
from cairn_operator.observed import Observed, identity
from cairn_operator.rollout import PoolId, RolloutState, Step, next_step
from cairn_operator.rollout_state import read_rollout_state
from cairn_operator.workers import has_condition, nodes_of, pool_of
from cairn_store.catalog import Canary, Deployment


@dataclass(frozen=True)
class Plan:
    apply: Sequence[Object]
    scale: Sequence[tuple[Object, int]]
    """Workloads, and their new numbers of pods. Nothing else of a workload ever changes, so none restarts its pods."""
    resume: Sequence[Object]
    """Suspended Jobs."""
    delete: Sequence[Object]
    names: Sequence[str]
    catalog_entry: Deployment | None
    state: RolloutState
    step: Step
    job: Object | None
    """The download Job or the resolve Job, as it is in the cluster or else as it will be."""
    commit: str | None
    """The commit that the resolve Job found."""
    held: bool
    """The spec's revision cannot start yet."""
    check: Object | None
    """The Job that the spec's revision has yet to pass, as it is in the cluster or else as it will be."""
    adapters: Sequence[PlannedAdapter] = ()

    @property
    def scales_down(self) -> bool:
        return any(pods < workload["spec"]["replicas"] for workload, pods in self.scale)


def make_plan(deployment: ModelDeployment, observed: Observed, installation: Installation, token: str) -> Plan:
    target = revision(deployment)
    refused = bool(observed.forbidden_fields or observed.foreign_token)
    lacks_input = refused or bool(
        observed.missing_keys or observed.missing_claim or deployment.served_name in observed.taken_names
    )
    wanted_check = check_job(deployment, installation)
    check = wanted_check and (observed.find(wanted_check) or wanted_check)
    state = read_rollout_state(deployment, observed, check)
    started = any(revision == target for _, revision in state.pools)

    resolving = resolve_job(deployment, installation)
    commit = pinned_commit(deployment, observed, resolving)
    resolving = None if started or commit else resolving
    wanted_job = resolving or download_job(deployment, installation)
    job = wanted_job and (observed.find(wanted_job) or wanted_job)
    lacks_weights = resolving is not None or (job is not None and not has_condition(job, "Complete"))
    held = refused or (not started and (lacks_input or lacks_weights))

    pending_check = check if target in state.unchecked and not held else None

    step = Step({}, ()) if held else next_step(deployment.spec, target, state)
    # A candidate that failed gives back the GPUs that it took from what serves.
    withdrawn = bool(pending_check and has_condition(pending_check, "Failed") and step.serving)
    if (held and state.pools) or withdrawn:
        step = _while_held(deployment, replace(state, serving=step.serving) if withdrawn else state)

    created = [] if held or withdrawn else list(_new_workloads(deployment, observed, step.sizes, installation, commit))
    kept = [workload for workload in observed.workloads if _is_needed(workload, deployment, observed, step)]
    supporting = supporting_objects(deployment, [*kept, *created], installation)
    secret = None if observed.foreign_token else objects.token_secret(deployment, token)
    adapters = [] if refused else list(plan_adapters(deployment, observed, installation))
    downloads = list({identity(one): one for one in (job, *(adapter.job for adapter in adapters)) if one}.values())
    once = list(filter(None, [secret, *([] if lacks_input else downloads), pending_check]))
    # A check that has passed stays, for its log.
    passed = check if check and has_condition(check, "Complete") else None
    wanted = {identity(one) for one in (*once, *supporting, *kept, *downloads, *filter(None, [passed]))}
    pods = [(workload, step.sizes[pool_of(workload)] * nodes_of(workload)) for workload in kept]

    names = _names(deployment, observed)
    adapters = adapters if names else []
    return Plan(
        apply=[
            *(one for one in once if observed.find(one) is None),
            *(one for one in supporting if not _contains(observed.find(one), one)),
            *created,
        ],
        scale=[(workload, count) for workload, count in pods if count != workload["spec"]["replicas"]],
        resume=[pending_check] if pending_check and step.awaits_check and pending_check["spec"]["suspend"] else [],
        delete=[one for one in observed.objects if identity(one) not in wanted],
        names=[*names, *(adapter.lora.name for adapter in adapters)],
        catalog_entry=_entry(deployment, observed, step, names, adapters, token) if names else None,
        state=state,
        step=step,
        job=job,
        commit=commit,
        held=held,
        check=pending_check,
        adapters=adapters,
    )


def _entry(
    deployment: ModelDeployment,
    observed: Observed,
    step: Step,
    names: Sequence[str],
    adapters: Sequence[PlannedAdapter],
    token: str,
) -> Deployment:
    workers = (entry for worker in observed.workers for entry in worker.entries(step.serving))
    entry = Deployment.of(deployment, names, workers, token, (adapter.lora for adapter in adapters))
    if step.canary and (canary := deployment.spec.rollout.canary):
        return msgspec.structs.replace(entry, canary=Canary(step.canary, step.stable, canary.percent))
    return entry


def supporting_objects(
    deployment: ModelDeployment, workloads: Sequence[Object], installation: Installation
) -> list[Object]:
    roles = {pool_of(workload)[0] for workload in workloads}
    spans_nodes = any(workload["kind"] == "StatefulSet" for workload in workloads)
    return [
        objects.network_policy(deployment, installation),
        *(objects.disruption_budget(deployment, role) for role in ROLES if role in roles),
        *([objects.peer_service(deployment)] if spans_nodes else []),
    ]


def _while_held(deployment: ModelDeployment, state: RolloutState) -> Step:
    """The serving revision keeps its size, unless replicas is 0: a lower count may be meant for the one that waits."""
    running = [revision for _, revision in state.pools]
    newest = next((revision for revision in reversed(state.serving) if revision in running), running[0])
    if state.stable in running and not deployment.spec.rollout.holds_canary:
        newest = state.stable  # The end of a canary was meant for the revision that waits.
    step = next_step(deployment.spec, newest, state)
    least = {key: len(pool.ready) for key, pool in state.pools.items() if key[1] == newest}
    kept = {key: max(size, step.sizes[key]) for key, size in least.items() if deployment.spec.decode.replicas}
    return replace(step, sizes={**step.sizes, **kept}, awaits_check=False)


def _new_workloads(
    deployment: ModelDeployment,
    observed: Observed,
    sizes: Mapping[PoolId, int],
    installation: Installation,
    commit: str | None,
) -> Iterator[Object]:
    target = revision(deployment)
    siblings = {role: one for one in observed.workloads for role in ROLES if pool_of(one) == (role, target)}
    if earlier := remembered(observed, target):
        installation = replace(installation, pinned_image=earlier.image)
    for sibling in siblings.values():
        # The workers of a revision exchange state, so they run one image, whatever Cairn was upgraded to since.
        image = sibling["spec"]["template"]["spec"]["containers"][0]["image"]
        installation = replace(installation, pinned_image=image)
    for role in deployment.spec.roles:
        if role not in siblings:
            yield objects.workload(deployment, role, sizes[role, target], installation, commit)


def _is_needed(workload: Object, deployment: ModelDeployment, observed: Observed, step: Step) -> bool:
    """An emptied workload stays until its last pod has drained, or for as long as a failed check could refill it."""
    role, its_revision = pool = pool_of(workload)
    in_spec = its_revision == revision(deployment) and role in deployment.spec.roles
    has_pods = any((worker.role, worker.revision) == pool for worker in observed.workers)
    in_reserve = its_revision in step.serving and revision(deployment) not in step.serving
    return (
        in_spec
        or (deployment.spec.rollout.holds_canary and its_revision == step.stable != revision(deployment))
        or has_pods
        or bool(in_reserve and deployment.spec.decode.replicas)
        or bool(step.sizes[pool] or workload["spec"]["replicas"])
    )


def _names(deployment: ModelDeployment, observed: Observed) -> Sequence[str]:
    """The model's own. A change to a served name that is taken leaves the old names answering."""
    status, names = observed.status, deployment.own_names
    if deployment.served_name in observed.taken_names:
        of_adapters = {one.name for one in (*status.adapters, *(deployment.spec.model.adapters or ()))}
        names = [name for name in status.served_names if name not in of_adapters]
    return [name for name in dict.fromkeys(names) if name not in observed.taken_names]


def _contains(live: Any, wanted: Any) -> bool:
    """The API server adds defaults, and others may add labels."""
    if isinstance(wanted, dict):
        return isinstance(live, dict) and all(_contains(live.get(name), value) for name, value in wanted.items())
    if isinstance(wanted, list):
        return isinstance(live, list) and len(live) == len(wanted) and all(map(_contains, live, wanted))
    return bool(live == wanted)
