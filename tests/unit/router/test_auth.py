"""A deployment's token, as the key of its rollout's check."""

import pytest

from cairn_router.api.auth import Authenticator, refuse_check, require_admin
from cairn_router.fleet.fleet import Fleet
from cairn_router.protocol.errors import ApiError
from cairn_store.catalog import Catalog, Deployment, WorkerEntry


def admit(key, state="candidate", **headers):
    fleet, worker = Fleet(None, None), WorkerEntry("w", "http://w", "decode", "r", "cairn", state)
    fleet.catalog = Catalog(tuple(Deployment(model, (worker,), f"token-{model}") for model in ("a", "*")))
    return Authenticator(None).admit({"authorization": f"Bearer {key}"} | headers, fleet), fleet


@pytest.mark.parametrize("model", ["a", "*"])
def test_it_may_use_its_own_model_and_no_other(model):
    team, fleet = admit(f"token-{model}", **{"x-cairn-revision": "r", "x-cairn-cold": "1"})
    assert (team.name, [one.model for one in fleet.deployments if team.may_use(one)]) == ("_check", [model])


def test_it_may_render_and_sees_no_workers_or_records():
    team, _ = admit("token-a")
    assert require_admin(team, or_check=True) is team
    for guard in (require_admin, refuse_check):
        with pytest.raises(ApiError, match="needs the admin key"):
            guard(team)


@pytest.mark.parametrize("state", ["serving", "draining"])
def test_with_no_candidate_it_is_no_key(state):
    with pytest.raises(ApiError, match="not valid"):
        admit("token-a", state)


def test_the_checks_of_one_namespace_are_one_caller():
    def model(namespace, name):
        return Deployment(name, (WorkerEntry(f"{namespace}/{name}", "", "decode", "r", "cairn", "candidate"),), name)

    fleet = Fleet(None, None)
    fleet.catalog = Catalog((model("one", "a"), model("one", "b"), model("other", "c")))
    a, b, c = (Authenticator(None).admit({"x-api-key": token}, fleet).caller for token in "abc")
    assert a == b != c
