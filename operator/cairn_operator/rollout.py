"""The next step of a rollout: how many workers each revision's pools should have, and which revisions serve.

A step reads only what the cluster shows, so a rollout goes on after a restart, and a revert is just a rollout.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter

from cairn_crds.model_deployment import ROLES, ModelDeploymentSpec, Role

PoolId = tuple[Role, str]
"""A role and a revision."""


@dataclass(frozen=True)
class Pool:
    ready: Sequence[bool] = ()
    """For each worker that was asked for, whether it is ready. Scaling down takes them from the end."""
    placed: int = 0
    """Workers that have their nodes."""
    lacks_room: bool = False
    """A worker waits for GPUs, or other resources, that something else holds."""


@dataclass(frozen=True)
class RolloutState:
    pools: Mapping[PoolId, Pool] = field(default_factory=dict)
    serving: Sequence[str] = ()
    quiet: bool = True
    """No worker has stopped lately, so no GPUs are about to come free for a pool that lacks them."""
    unchecked: Collection[str] = ()
    """Revisions that may not begin to serve, because they have not passed the check."""
    paired: Collection[str] = ()
    """Revisions whose prefill and decode workers serve only together."""
    stable: str = ""


@dataclass(frozen=True)
class Step:
    sizes: Mapping[PoolId, int]
    serving: Sequence[str]
    awaits_check: bool = False
    """The target would serve now, if it had passed the check."""
    stable: str = ""
    """The newest revision that has answered as more than a canary."""
    canary: str = ""
    """The revision that is held at a share beside it."""


def next_step(spec: ModelDeploymentSpec, target: str, state: RolloutState) -> Step:
    step = _Rollout(spec, target, state).step()
    answering = [one for one in step.serving if any(state.pools.get(("decode", one), Pool()).ready)]
    stable = state.stable if ("decode", state.stable) in state.pools else next(iter(answering), "")
    if not spec.rollout.holds_canary or stable in ("", target):
        return replace(step, stable=target if target in answering else stable)
    sizes = {key: size for role in ROLES for key, size in _beside_canary(spec, role, target, stable, state, step)}
    canary = next((one for one in reversed(step.serving) if one != stable and sizes.get(("decode", one))), "")
    return replace(step, sizes=sizes, stable=stable, canary=canary)


def _beside_canary(
    spec: ModelDeploymentSpec, role: Role, target: str, stable: str, state: RolloutState, step: Step
) -> Iterator[tuple[PoolId, int]]:
    """The sizes of one role's pools. A ready worker goes only once another has taken its place."""
    assert spec.rollout.canary is not None
    pools = {revision: pool for (its_role, revision), pool in state.pools.items() if its_role == role}
    new, old = pools.pop(target, Pool()), pools.pop(stable, None)
    wanted = spec.replicas(role) if spec.decode.replicas else 0
    share = math.ceil(wanted * spec.rollout.canary.percent / 100)
    # The stable revision keeps a pool that the new one does without.
    rest = max(1, wanted - share) if wanted else len(old.ready) if old and spec.decode.replicas else 0
    stuck = state.quiet and (new.lacks_room or (old is not None and old.lacks_room))
    owed = wanted - (spec.rollout.max_unavailable if stuck or not spec.rollout.max_surge else 0)
    taken_over = min(share, sum(new.ready)) if target in step.serving else 0
    lacking = max(0, owed - taken_over - sum(old.ready if old else ()))

    others = 0
    for revision, pool in pools.items():  # Earlier canaries.
        others += (kept := min(sum(pool.ready), lacking - others) if revision in step.serving else 0)
        yield (role, revision), kept
    size = max(rest, min(len(old.ready), owed - taken_over - others)) if old else 0
    if old:
        yield (role, stable), size
    # Once no more room will be made, it takes its share even if that is above maxSurge.
    room = wanted + spec.rollout.max_surge - size - others if size + others > rest else share
    yield (role, target), max(min(share, max(room, len(new.ready))), min(sum(new.ready), share + lacking - others))


class _Rollout:
    def __init__(self, spec: ModelDeploymentSpec, target: str, state: RolloutState) -> None:
        self._spec, self._target, self._quiet = spec, target, state.quiet
        self._new = {role: state.pools.get((role, target), Pool()) for role in ROLES}
        existing = list(dict.fromkeys(revision for _, revision in state.pools))
        # A status that was lost, as in a restore from a backup, must not stop what runs.
        trusted = [revision for revision in existing if revision not in state.unchecked]
        self._serving = [revision for revision in state.serving if revision in existing] or trusted
        self._unchecked = target in state.unchecked and target not in self._serving
        self._old: dict[Role, dict[str, list[bool]]] = {role: {} for role in ROLES}
        for (role, revision), pool in state.pools.items():
            if revision != target:
                # A candidate that was given up has no traffic, so it needs no workers.
                self._old[role][revision] = list(pool.ready) if revision in self._serving else []
        self._lacks_room = any(pool.lacks_room for pool in self._new.values())
        self._paired = {target, *existing}.intersection(state.paired)
        # With pairs, a pool that surged could take the room that was made for the other, and neither would go on.
        self._surge = 0 if self._paired and spec.rollout.max_unavailable else spec.rollout.max_surge

    def step(self) -> Step:
        awaits_check = self._unchecked and self._has_every_role()
        if self._target not in self._serving and not self._unchecked and self._can_serve():
            self._serving.append(self._target)
        self._retire_decode()
        unlent = self._unlent_prefill() if self._lending else None
        self._retire_prefill()
        sizes = {(role, revision): len(ready) for role in ROLES for revision, ready in self._old[role].items()}
        sizes["prefill", self._target] = self._new_size("prefill") if unlent is None else unlent
        sizes["decode", self._target] = self._new_size("decode")
        return Step(sizes, self._serving, awaits_check)

    def _can_serve(self) -> bool:
        """A revision is a candidate until it has a worker of each role, or is the best that there is."""
        old = self._old["decode"].items()
        return self._has_every_role() or not any(any(ready) and not self._lacks_prefill(one) for one, ready in old)

    def _lacks_prefill(self, revision: str) -> bool:
        return revision in self._paired and not any(self._old["prefill"].get(revision, ()))

    def _has_every_role(self) -> bool:
        does_without = self._target not in self._paired and (not self._spec.replicas("prefill") or self._lacks_room)
        return any(self._new["decode"].ready) and (any(self._new["prefill"].ready) or does_without)

    def _retire_decode(self) -> None:
        stuck = self._new["decode"].lacks_room and self._quiet
        if stuck or not self._surge:
            for ready in self._old["decode"].values():
                while ready and not ready[-1]:
                    ready.pop()
        # Decode workers can do without prefill, so that gives way before anything that a client would miss.
        prefill_gave_way = not self._old_size("prefill") and not (self._lending and self._new["prefill"].placed)
        dips = (stuck or not self._surge) and (prefill_gave_way or self._paired)
        self._shrink("decode", self._owed("decode") - (self._spec.rollout.max_unavailable if dips else 0))

    def _retire_prefill(self) -> None:
        for revision, ready in self._old["prefill"].items():
            if not self._old["decode"].get(revision):
                ready.clear()
        if self._paired:
            self._retire_paired_prefill()
            return
        # Old decode workers pair with no other revision, so one stays for as long as they do.
        self._shrink("prefill", max(self._owed("prefill"), min(1, self._spec.replicas("prefill"))))
        replacement_is_up = all(self._new["prefill"].ready) and self._room("prefill") <= len(self._new["prefill"].ready)
        if (self._lacks_room and self._quiet) or (not self._surge and replacement_is_up):
            next((ready for ready in self._old["prefill"].values() if ready), [False]).pop()

    def _retire_paired_prefill(self) -> None:
        """Here a client would miss a prefill worker as much as a decode worker, so it too goes by maxUnavailable."""
        owed = self._owed("prefill") - self._spec.rollout.max_unavailable
        # The last one stays with its decode workers, unless no new one can start while it does.
        is_in_the_way = not self._surge and self._spec.replicas("prefill") == 1 and self._target not in self._serving
        self._shrink("prefill", owed if is_in_the_way else max(1, owed))

    @property
    def _lending(self) -> bool:
        """Whether new decode workers borrow the prefill pool's GPUs, so that none is missing during the rollout."""
        spec = self._spec
        gpus = {role: spec.gpus(role) * spec.pool(role).nodes for role in ROLES}
        enough = spec.replicas("prefill") * gpus["prefill"] >= gpus["decode"]
        return self._new["decode"].lacks_room and self._old_size("decode") > 0 and enough and not self._paired

    def _unlent_prefill(self) -> int:
        """New prefill workers stop competing for room, and give theirs up once the old ones are all gone."""
        takes_one = self._quiet and not self._old_size("prefill")
        return min(self._spec.replicas("prefill"), max(0, self._new["prefill"].placed - takes_one))

    def _new_size(self, role: Role) -> int:
        wanted = self._spec.replicas(role)
        if not self._old_ready("decode"):
            return wanted
        return min(wanted, max(len(self._new[role].ready), self._room(role), self._taken_over(role) + self._surge))

    def _shrink(self, role: Role, owed: int) -> None:
        """Shrinks to `owed` old workers, but never to fewer than `owed` ready ones."""
        spare_ready = self._old_ready(role) - owed
        for _ in range(self._old_size(role) - max(0, owed)):
            ready = min(filter(None, self._old[role].values()), key=itemgetter(-1))
            if ready[-1] and spare_ready <= 0:
                return
            spare_ready -= ready.pop()

    def _owed(self, role: Role) -> int:
        """How many workers the old revisions still stand in for."""
        wanted = self._spec.replicas(role)
        if self._target not in self._serving and len(self._serving) == 1 and self._surge and self._spec.decode.replicas:
            # Fewer replicas may be meant for a candidate that never serves, so those beyond go only to make room.
            return max(wanted, self._old_size(role) - (self._lacks_room and self._quiet))
        return wanted - self._taken_over(role)

    def _taken_over(self, role: Role) -> int:
        return sum(self._new[role].ready) if self._target in self._serving else 0

    def _room(self, role: Role) -> int:
        return self._spec.replicas(role) + self._surge - self._old_size(role)

    def _old_size(self, role: Role) -> int:
        return sum(map(len, self._old[role].values()))

    def _old_ready(self, role: Role) -> int:
        return sum(map(sum, self._old[role].values()))
