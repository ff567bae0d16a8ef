"""One pass over one ModelDeployment: observe, plan, publish, change, report."""

import logging
import time
from dataclasses import replace

import msgspec
from pydantic import ValidationError

from cairn_crds.checks import STORED
from cairn_crds.manifest import describe
from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.status import Condition, Problem, Status
from cairn_engines.revision import revision
from cairn_operator import naming
from cairn_operator.autoscaling import Autoscaling
from cairn_operator.catalog_publisher import API_TIMEOUT_S, COMPARE_S, CatalogPublisher, NoRoom, ObjectKey
from cairn_operator.installation import Installation
from cairn_operator.kube import ApiError, Kube
from cairn_operator.name_owners import NameOwners
from cairn_operator.naming import Object
from cairn_operator.objects import token_secret
from cairn_operator.observe import observe, read_owned
from cairn_operator.observed import Observed
from cairn_operator.owner_references import owned_by, reference
from cairn_operator.plan import Plan, make_plan
from cairn_operator.problems import expects_workers, find_problems, waiting_for
from cairn_operator.rollout_state import is_scaling_down
from cairn_operator.secret_values import new_secret_text, secret_text
from cairn_operator.status import derive_status, events, timestamp, unreadable_status
from cairn_store.catalog import Deployment, WorkerEntry

log = logging.getLogger(__name__)

# The scheduler waits up to ten seconds before it tries a pod again.
_QUIET_S = 12
# Secrets, claims, nodes, Events and Redis are not watched, so a deployment that waits on one of them looks again.
_SOON_S, _FOR_FINDINGS_S, _LATER_S = 5, 60, 300
_REFUSALS = (400, 403, 422, 500)
_MAX_SPEC_VALUES, _MAX_SPEC_BYTES = 5000, 512 * 2**10


class Reconciler:
    def __init__(
        self,
        kube: Kube,
        owners: NameOwners,
        publisher: CatalogPublisher,
        autoscaling: Autoscaling,
        installation: Installation,
    ) -> None:
        self._autoscaling = autoscaling
        self._kube, self._owners, self._publisher, self._installation = kube, owners, publisher, installation
        self._scaled_down_at: dict[ObjectKey, float] = {}
        self._refusals: dict[ObjectKey, list[Problem]] = {}
        self.conditions: dict[ObjectKey, list[Condition]] = {}

    async def reconcile(self, key: ObjectKey) -> float | None:
        """Returns the seconds until the next pass, if nothing calls for one before. None for a deleted resource."""
        try:
            return await self._reconcile(key)
        except Exception as error:
            if self._may_last(error):  # The first catalog waits for every resource.
                self._publisher.carry_over(key)
            raise

    def _may_last(self, error: Exception) -> bool:
        """Just after a start, API errors get a few tries."""
        return not isinstance(error, ApiError) or time.monotonic() > self._publisher.resynced_at + API_TIMEOUT_S

    async def _reconcile(self, key: ObjectKey) -> float | None:
        resource = await self._kube.get("ModelDeployment", *key)
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            self._scaled_down_at.pop(key, None)
            self._refusals.pop(key, None)
            self.conditions.pop(key, None)
            self._autoscaling.forget(key)
            await self._publisher.put(key, None)
            return None
        before, generation = Status.model_validate(resource.get("status", {})), resource["metadata"]["generation"]
        try:
            _check_size(resource.get("spec", {}))
            deployment = ModelDeployment.model_validate(resource | {"metadata": key._asdict()}, context=STORED)
            self._publisher.reserve_room(key, deployment.spec.model.template_kwargs)
        except (ValidationError, NoRoom) as error:
            cause = describe(error) if isinstance(error, ValidationError) else str(error)
            await self._follow_pods(key, resource, before)
            await self._report(resource, before, unreadable_status(before, cause, generation, timestamp()))
            return _LATER_S

        try:
            deployment = self._autoscaling.sized(key, deployment, before)
            observed, plan = await self._plan(key, resource, deployment, before)
            entry = self._entry(key, deployment, observed, plan)
        except Exception as error:
            if self._may_last(error):  # As when someone has edited a workload, or a policy refuses a ServedName.
                await self._follow_pods(key, resource, before)
            raise

        # The routers must know of a worker before the one that it replaces stops.
        published = await self._publisher.put(key, entry)
        self._autoscaling.observe(key, observed, plan.catalog_entry.id if plan.catalog_entry else None)
        if plan.scales_down and published:
            for pod, annotations in self._autoscaling.deletion_costs(key, observed):
                await self._kube.annotate(pod, annotations)
        refusals = self._refusals[key] = await self._change(resource, plan, published=published)
        if plan.scales_down or is_scaling_down(observed):
            self._scaled_down_at[key] = time.monotonic()

        policy = await self._publisher.policy(plan.catalog_entry, revision(deployment))
        slow_transfers, note = await self._publisher.findings(plan.catalog_entry, revision(deployment))
        canary = await self._publisher.compare(plan.catalog_entry, before.canary)
        observed = replace(observed, policy=policy, slow_transfers=slow_transfers, worker_note=note, canary=canary)
        problems = [*find_problems(deployment, observed, plan), *refusals]
        if not published:
            effect = "No worker is stopped meanwhile."
            problems.append(Problem("RedisUnavailable", f"{self._publisher.redis_error} {effect}"))
        await self._report(
            resource, before, derive_status(deployment, observed, plan, problems, generation, timestamp())
        )
        lacks_room = any(pool.lacks_room for pool in plan.state.pools.values())
        unprobed = observed.is_up and deployment.spec.model.generates and observed.policy is None
        waits = lacks_room or unprobed or observed.stalled or any(worker.draining for worker in observed.workers)
        if problems or waits:
            return _SOON_S
        has_findings = deployment.spec.prefill or deployment.spec.model.adapters
        return COMPARE_S if plan.step.canary else _FOR_FINDINGS_S if has_findings else _LATER_S

    async def _plan(
        self, key: ObjectKey, resource: Object, deployment: ModelDeployment, before: Status
    ) -> tuple[Observed, Plan]:
        observed = await observe(self._kube, resource, deployment, before, self._installation)
        # A forbidden resource must not claim a name, since that name is about to be served from another namespace.
        await self._owners.claim(key.namespace, [] if observed.forbidden_fields else deployment.served_names)
        taken_names = self._publisher.taken(key, [*deployment.served_names, *before.served_names])
        # The leader before this one may have just stopped a worker.
        quiet = time.monotonic() - max(self._scaled_down_at.get(key, 0), self._publisher.resynced_at) > _QUIET_S
        observed = replace(observed, quiet=quiet, taken_names=taken_names)
        stored = secret_text(observed.find(token_secret(deployment, None)), naming.TOKEN_KEY)
        token = stored or self._publisher.token(key) or new_secret_text()
        return observed, make_plan(deployment, observed, self._installation, token)

    async def _follow_pods(self, key: ObjectKey, resource: Object, before: Status) -> None:
        """Even with no plan, because the address of a pod that has gone may pass to a stranger's."""
        owned, entries = await read_owned(self._kube, resource), tuple[WorkerEntry, ...]()
        try:
            workers = Observed(*owned).workers
            entries = tuple(entry for worker in workers for entry in worker.entries(before.serving_revisions))
        finally:  # Pods that cannot be made out are no workers.
            await self._publisher.put_workers(key, entries)

    def _entry(self, key: ObjectKey, deployment: ModelDeployment, observed: Observed, plan: Plan) -> Deployment | None:
        if plan.catalog_entry is None:
            return None
        problems = [*find_problems(deployment, observed, plan), *self._refusals.get(key, ())]
        expected = expects_workers(deployment, observed, plan, problems)
        return msgspec.structs.replace(
            plan.catalog_entry, expects_workers=expected, waiting_for=waiting_for(observed, plan)
        )

    async def _change(self, resource: Object, plan: Plan, *, published: bool) -> list[Problem]:
        """An object that is refused holds up what follows it, which may depend on it."""
        try:
            for wanted in plan.apply:
                log.info("%s: applying the %s %s", ObjectKey.of(resource), wanted["kind"], wanted["metadata"]["name"])
                write = self._kube.create if wanted["kind"] == "Secret" else self._kube.apply
                await write(owned_by(resource, wanted))
            for workload, pods in plan.scale:
                if published or pods > workload["spec"]["replicas"]:
                    log.info("%s: scaling %s to %d", ObjectKey.of(resource), workload["metadata"]["name"], pods)
                    await self._kube.set_spec(workload, replicas=pods)
            # Until the routers know of the candidate, they would refuse the check.
            for job in plan.resume if published else ():
                log.info("%s: starting the Job %s", ObjectKey.of(resource), job["metadata"]["name"])
                await self._kube.set_spec(job, suspend=False)
            for unwanted in plan.delete:
                log.info(
                    "%s: deleting the %s %s", ObjectKey.of(resource), unwanted["kind"], unwanted["metadata"]["name"]
                )
                await self._kube.delete(unwanted)
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            return [Problem("ObjectRefused", f"The API server refuses an object; check podTemplate. {error}"[:2000])]
        return []

    async def _report(self, resource: Object, before: Status, status: Status) -> None:
        """The one writer of status."""
        self.conditions[ObjectKey.of(resource)] = status.conditions
        if status == before:
            return
        await self._kube.write_status(resource, status.model_dump(by_alias=True))
        namespace, name = ObjectKey.of(resource)
        for event in events(before, status):
            body = {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {"generateName": f"{name}-", "namespace": namespace},
                "involvedObject": reference(resource) | {"namespace": namespace},
                "source": {"component": "cairn-operator"},
                **dict.fromkeys(("firstTimestamp", "lastTimestamp"), timestamp()),
                **event._asdict(),
            }
            await self._kube.create(body)


def _check_size(spec: Object) -> None:
    """Each pass copies a spec many times, on the one event loop that also keeps the Lease."""
    values: list[object] = [spec | {"model": spec.get("model", {}) | {"chatTemplateKwargs": None}}]
    for value in values:
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(values) > _MAX_SPEC_VALUES:
            raise NoRoom(f"spec: it has over {_MAX_SPEC_VALUES:,} values; shorten podTemplate, env or args")
    if len(msgspec.json.encode(values[0])) > _MAX_SPEC_BYTES:
        raise NoRoom(f"spec: it is over {_MAX_SPEC_BYTES // 2**10} KiB; shorten podTemplate, env or args")
