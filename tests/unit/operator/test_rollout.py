"""Rollouts, played to their end in a model of a cluster."""

import math
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cairn_crds.model_deployment import ROLES, ModelDeploymentSpec
from cairn_operator.rollout import Pool, RolloutState, next_step


def spec_of(prefill=1, decode=2, surge=1, unavailable=0, prefill_gpus=1, decode_gpus=1):
    return ModelDeploymentSpec.model_validate(
        {
            "model": {"source": "hf://a/b"},
            "prefill": {"replicas": prefill, "gpus": prefill_gpus},
            "decode": {"replicas": decode, "gpus": decode_gpus},
            "rollout": {"maxSurge": surge, "maxUnavailable": unavailable},
        }
    )


@dataclass(eq=False)
class Worker:
    role: str
    revision: str
    state: str = "pending"


class Cluster:
    """In each turn the operator acts, and then one worker that can moves on: placed, ready, or gone."""

    def __init__(self, spec, spare_gpus, random, broken=(), paired=()):
        self.spec, self.random, self.broken, self.paired = spec, random, broken, paired
        self.was_down, self.stable = False, "a"
        self.workers = [Worker(role, "a", "ready") for role in ROLES for _ in range(spec.replicas(role))]
        self.gpus = self.used() + spare_gpus
        self.serving, self.stopped = ["a"], []
        self.unchecked, self.awaits_check = [], False
        self.fewest_decode, self.most = spec.decode.replicas, dict.fromkeys(ROLES, 0)

    def used(self):
        return sum(self.spec.gpus(w.role) for w in self.workers if w.state != "pending")

    def fits(self, worker):
        return self.used() + self.spec.gpus(worker.role) <= self.gpus

    def live(self, role, revision=None):
        members = [
            w for w in self.workers if w.role == role and revision in (None, w.revision) and w.state != "draining"
        ]
        return sorted(members, key=lambda worker: ["ready", "loading", "pending"].index(worker.state))

    def operate(self, target):
        pools = {}
        for revision in sorted({worker.revision for worker in self.workers}):
            for role in ROLES:
                members = self.live(role, revision)
                lacks_room = any(w.state == "pending" and not self.fits(w) for w in members)
                placed = sum(w.state != "pending" for w in members)
                pools[role, revision] = Pool([w.state == "ready" for w in members], placed, lacks_room)
        quiet = not any(w.state == "draining" or (w.state == "pending" and self.fits(w)) for w in self.workers)
        state = RolloutState(pools, self.serving, quiet, self.unchecked, self.paired, self.stable)
        step = next_step(self.spec, target, state)
        self.stable = step.stable
        self.serving, self.awaits_check, changed = step.serving, step.awaits_check, False
        for (role, revision), size in step.sizes.items():
            members = self.live(role, revision)
            changed |= size != len(members)
            self.workers += [Worker(role, revision) for _ in range(size - len(members))]
            for worker in members[size:]:
                if worker.state == "pending":
                    self.workers.remove(worker)
                else:
                    worker.state = "draining"
                    self.stopped.append(worker.role)
        return changed

    def turn(self, target):
        changed = self.operate(target)
        ready = sum(w.state == "ready" and w.revision in self.serving for w in self.live("decode"))
        self.fewest_decode = min(self.fewest_decode, ready)
        self.was_down |= not any(map(self.can_answer, self.serving))
        self.most = {role: max(self.most[role], len(self.live(role))) for role in ROLES}
        able = [
            w
            for w in self.workers
            if w.state == "draining"
            or (w.state == "pending" and self.fits(w))
            or (w.state == "loading" and w.revision not in self.broken)
        ]
        if able:
            worker = self.random.choice(able)
            if worker.state == "draining":
                self.workers.remove(worker)
            else:
                worker.state = {"pending": "loading", "loading": "ready"}[worker.state]
        return changed or able

    def can_answer(self, revision):
        roles = ROLES if revision in self.paired else ["decode"]
        return all(any(w.state == "ready" for w in self.live(role, revision)) for role in roles)

    def run(self, target):
        assert not all(self.turn(target) for _ in range(1000)), "it never comes to rest"
        return self

    def runs(self, target):
        wanted = [(role, target, "ready") for role in ROLES for _ in range(self.spec.replicas(role))]
        return sorted((w.role, w.revision, w.state) for w in self.workers) == sorted(wanted) and target in self.serving


specs = (
    st.tuples(
        st.integers(0, 3),
        st.integers(1, 4),
        st.integers(0, 2),
        st.integers(0, 2),
        st.sampled_from([1, 2, 4]),
        st.sampled_from([1, 2, 4]),
    )
    .filter(lambda sizes: sizes[2] or sizes[3])
    .map(lambda sizes: spec_of(*sizes))
)
spares = st.sampled_from([0, 0, 1, 2, 4, 100])
randoms = st.randoms(use_true_random=False)


def can_finish(spec, spare):
    lendable = spec.replicas("prefill") * spec.gpus("prefill")
    return spec.rollout.max_unavailable or max(spare, lendable) >= spec.gpus("decode")


@settings(max_examples=400)
@given(specs, spares, randoms)
def test_a_rollout_keeps_its_limits_and_ends_if_there_is_any_way(spec, spare, random):
    cluster = Cluster(spec, spare, random).run("b")
    assert cluster.fewest_decode >= spec.decode.replicas - spec.rollout.max_unavailable
    assert all(
        cluster.most[role] <= spec.replicas(role) + max(spec.rollout.max_surge, role == "prefill") for role in ROLES
    )
    assert cluster.runs("b") or not can_finish(spec, spare)


@settings(max_examples=400)
@given(specs.filter(lambda spec: spec.replicas("prefill")), spares, randoms, st.sampled_from(["ab", "a", "b"]))
def test_pairs_keep_both_halves_through_a_rollout(spec, spare, random, paired):
    cluster, unavailable = Cluster(spec, spare, random, paired=paired).run("b"), spec.rollout.max_unavailable
    assert not cluster.was_down or unavailable >= min(map(spec.replicas, ROLES))
    assert cluster.runs("b") or not (unavailable or spare >= sum(map(spec.gpus, ROLES)) * spec.rollout.max_surge)


@settings(max_examples=400)
@given(specs, spares, randoms, st.integers(0, 30), st.sampled_from(["a", "c"]), st.sampled_from([(), ("b",)]))
def test_a_revert_or_a_third_revision_at_any_moment(spec, spare, random, turns, target, broken):
    cluster = Cluster(spec, spare, random, broken)
    for _ in range(turns):
        cluster.turn("b")
    cluster.run(target)
    assert cluster.fewest_decode >= spec.decode.replicas - spec.rollout.max_unavailable
    assert cluster.runs(target) or not can_finish(spec, spare)


@given(specs.filter(lambda spec: spec.rollout.max_surge), randoms)
def test_with_room_to_surge_a_broken_revision_costs_nothing(spec, random):
    cluster = Cluster(spec, 100, random, broken=["b"]).run("b")
    assert (cluster.stopped, cluster.serving) == ([], ["a"])
    assert cluster.run("a").runs("a")


@given(specs.filter(lambda spec: spec.replicas("prefill")), randoms)
def test_with_no_spare_gpus_prefill_goes_first(spec, random):
    stopped = Cluster(spec, 0, random).run("b").stopped
    assert stopped[0] == "prefill"


@pytest.mark.parametrize("unavailable", [0, 1])
@given(random=randoms)
def test_four_and_four_on_eight_gpus_never_lacks_a_decode_worker(unavailable, random):
    cluster = Cluster(spec_of(1, 1, 1, unavailable, 4, 4), 0, random).run("b")
    assert cluster.runs("b")
    assert cluster.fewest_decode == 1


@settings(max_examples=200)
@given(specs, spares, randoms)
def test_an_unchecked_revision_comes_up_for_its_check_and_serves_only_after_it(spec, spare, random):
    cluster = Cluster(spec, spare, random)
    cluster.unchecked = ["b"]
    assert "b" not in cluster.run("b").serving
    assert cluster.awaits_check or not can_finish(spec, spare)
    cluster.unchecked = []
    assert cluster.run("b").runs("b") or not can_finish(spec, spare)
    assert cluster.fewest_decode >= spec.decode.replicas - spec.rollout.max_unavailable


def test_a_stateful_set_is_not_scaled_past_its_only_ready_worker():
    pools = {("decode", "a"): Pool([False, True]), ("decode", "b"): Pool([True])}
    sizes = next_step(spec_of(prefill=0), "b", RolloutState(pools, ["a", "b"])).sizes
    assert (sizes["decode", "a"], sizes["decode", "b"]) == (2, 2)


def test_an_old_worker_that_restarts_is_kept_while_the_new_revision_is_not_ready():
    pools = {("decode", "a"): Pool([True, False]), ("decode", "b"): Pool([False])}
    assert next_step(spec_of(prefill=0), "b", RolloutState(pools, ["a"])).sizes["decode", "a"] == 2


def test_a_lost_status_stops_nothing():
    pools = {("decode", "a"): Pool([True, True]), ("decode", "b"): Pool([False])}
    step = next_step(spec_of(prefill=0), "b", RolloutState(pools, []))
    assert (step.sizes["decode", "a"], "a" in step.serving) == (2, True)


@pytest.mark.parametrize("unchecked", [(), ("b",)])
def test_fewer_replicas_take_nothing_from_the_old_revision_until_the_new_one_serves(unchecked):
    old = {("decode", "a"): Pool([True] * 4), ("prefill", "a"): Pool([True] * 2)}

    def old_sizes(new, decode=1):
        state = RolloutState(old | {("decode", "b"): new}, ["a"], unchecked=unchecked)
        sizes = next_step(spec_of(prefill=0, decode=decode), "b", state).sizes
        return sizes["decode", "a"], sizes["prefill", "a"]

    assert old_sizes(Pool()) == old_sizes(Pool([False], placed=1)) == (4, 2)
    assert old_sizes(Pool([True], placed=1)) == ((4, 2) if unchecked else (0, 0))
    assert old_sizes(Pool([False], lacks_room=True))[0] == 3
    assert old_sizes(Pool(), decode=0) == (0, 0)


def with_canary(spec, percent):
    rollout = spec.rollout.as_written() | {"canary": {"percent": percent}}
    return ModelDeploymentSpec.model_validate(spec.as_written() | {"rollout": rollout})


@settings(max_examples=200)
@given(specs, randoms, st.lists(st.integers(1, 99), min_size=1, max_size=3), st.sampled_from(["", "ab"]))
def test_a_canary_holds_its_share_of_each_pool_until_it_is_promoted_or_reverted(spec, random, percents, paired):
    cluster = Cluster(spec, 100, random, paired=paired if spec.replicas("prefill") else "")
    for percent in percents:
        cluster.spec = with_canary(spec, percent)
        cluster.run("b")
        for role in filter(spec.replicas, ROLES):
            share = math.ceil(spec.replicas(role) * percent / 100)
            assert [len(cluster.live(role, one)) for one in "ab"] == [max(1, spec.replicas(role) - share), share]
    assert (cluster.serving, cluster.was_down) == (["a", "b"], False)
    assert cluster.fewest_decode >= spec.decode.replicas - spec.rollout.max_unavailable
    if random.random() < 0.5:
        assert cluster.run("a").runs("a")
    else:
        cluster.spec = with_canary(spec, 100)
        assert cluster.run("b").runs("b")


def revisions(cluster):
    return {worker.revision for worker in cluster.workers if worker.state == "ready"}


@given(specs, randoms, st.sampled_from(["", "c"]))
def test_a_second_canary_takes_the_place_of_the_first_and_costs_no_capacity(spec, random, broken):
    cluster = Cluster(with_canary(spec, 50), 100, random, broken).run("b").run("c")
    assert broken or revisions(cluster) == {"a", "c"}
    assert cluster.fewest_decode >= spec.decode.replicas - spec.rollout.max_unavailable


@given(randoms, st.integers(0, 1))
def test_with_no_spare_gpus_a_canary_takes_those_that_may_be_missing(random, surge):
    cluster = Cluster(with_canary(spec_of(2, 4, surge, 1), 25), 0, random).run("b")
    assert [len(cluster.live(role, "b")) for role in ROLES] == [1, 1]
    assert {worker.state for worker in cluster.workers} == {"ready"}


@given(specs, randoms, st.integers(0, 10))
def test_a_promoted_canary_is_the_stable_revision_at_once(spec, random, turns):
    cluster = Cluster(with_canary(spec, 30), 100, random).run("b")
    cluster.spec = spec
    for _ in range(1 + turns):
        cluster.turn("b")
    cluster.spec = with_canary(spec, 30)
    assert revisions(cluster.run("c")) == {"b", "c"}


@given(specs, randoms)
def test_a_revision_that_never_answered_is_not_kept_beside_its_fix(spec, random):
    cluster = Cluster(with_canary(spec, 30), 100, random, broken="a")
    cluster.stable = ""
    for worker in cluster.workers:
        worker.state = "loading"
    assert cluster.run("b").runs("b")
