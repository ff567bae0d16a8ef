import pytest

from cairn_router.protocol.errors import ApiError
from cairn_router.scheduling.pair_choices import MAX_CHOICES, PairChoices
from cairn_store.catalog import TeamEntry


def test_a_team_at_its_limit_loses_only_its_own_further_choices():
    choices, team = PairChoices(), TeamEntry("a")
    with choices.running(team, 1 + MAX_CHOICES), choices.running(team, 1):
        with pytest.raises(ApiError, match="too many choices"), choices.running(team, 2):
            pass
        with choices.running(TeamEntry("b"), 128):
            pass
    with choices.running(team, 1 + MAX_CHOICES):
        pass
