from types import SimpleNamespace

import pytest

from cairn_router.protocol.errors import ApiError
from cairn_router.scheduling.body_budget import BASE_BYTES, BodyBudget
from cairn_store.catalog import TeamEntry


def test_a_later_form_of_a_body_counts_only_for_what_it_adds():
    budget, third = BodyBudget(SimpleNamespace(deployments=())), BASE_BYTES // 3
    with budget.request_of(TeamEntry("a")) as one, budget.request_of(TeamEntry("a")) as other:
        one.reserve(third)
        one.reserve_in_all(2 * third)
        other.reserve(third // 2)
        with pytest.raises(ApiError, match="requests under way"):
            other.reserve_in_all(third)
