"""Holding requests while their model has no worker for them, but one is coming."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection

from msgspec.structs import replace

from cairn_router.conversation.turn import Turn
from cairn_router.fleet.fleet import Fleet, none_ready
from cairn_router.fleet.worker import Worker
from cairn_router.protocol.errors import ApiError, unavailable
from cairn_router.scheduling.fallback import find_fallback

MAX_HELD = 128
"""For each team and model, so that no team can take another's places."""

_POLL_S = 0.2


class Standby:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._by_team: Counter[tuple[str, str]] = Counter()
        self.held: Counter[str] = Counter()
        """By model."""

    async def wait(
        self,
        turn: Turn,
        since: float,
        failed: Callable[[], Collection[Worker]] = lambda: (),
        is_hopeless: Callable[[], bool] = lambda: False,
    ) -> Turn | None:
        """The turn, with its model's workers as they are once one can take it. None if none is coming.

        Its time counts from `since`, on the monotonic clock.
        """
        model, team, limit_s = turn.deployment.model, turn.team.name, turn.deployment.max_wait_for_worker_s
        if not limit_s or is_hopeless() or not await self._is_worth_waiting(turn := self._up_to_date(turn)):
            return None
        if self._by_team[model, team] >= MAX_HELD:
            raise _still_waiting(turn, f"The team {team} has {MAX_HELD} requests that wait for one")
        self._by_team[model, team] += 1
        self.held[model] += 1
        try:
            async with asyncio.timeout(since + limit_s - time.monotonic()):
                while not is_hopeless() and await self._is_worth_waiting(turn):
                    await asyncio.sleep(_POLL_S)
                    turn = self._up_to_date(turn)
                    pool = self._fleet.pool(turn.deployment, "home", turn.revision)
                    if set(pool).difference(failed()):
                        return turn
        except TimeoutError:
            raise _still_waiting(turn, f"The request has waited for {limit_s:g} s") from None
        finally:
            self._by_team[model, team] -= 1
            self.held[model] -= 1
        return None

    def _up_to_date(self, turn: Turn) -> Turn:
        if not (deployment := self._fleet.deployment_now(turn.deployment, turn.model, turn.team)):
            self._fleet.deployment(turn.model, turn.team)  # Raises, if the name is no longer served.
            raise unavailable(f"The name {turn.model} has passed to another deployment while the request waited.")
        revision = turn.revision if turn.pinned else None  # A canary's side may be gone.
        return replace(turn, deployment=deployment, revision=revision)

    async def _is_worth_waiting(self, turn: Turn) -> bool:
        deployment = turn.deployment
        # A revision whose workers have all gone, while another serves, gets no new one.
        if turn.pinned and not self._fleet.members(deployment, "home", turn.revision):
            return deployment.expects_workers and not self._fleet.pool(deployment, "home")
        # With a fallback, the client's retry is answered at once.
        return deployment.expects_workers and not await find_fallback(self._fleet, turn)


def _still_waiting(turn: Turn, limit: str) -> ApiError:
    return unavailable(f"{none_ready(turn.deployment)} {limit}.")
