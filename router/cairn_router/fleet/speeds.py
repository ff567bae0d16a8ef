"""How fast a worker is, as measured from its requests. Pure."""

from dataclasses import dataclass, field
from typing import Self

_DECAY = 0.8


@dataclass
class Rate:
    """A ratio of sums in which old samples fade. It starts from a guess, or is its pool's until it has a sample."""

    amount: float = 0
    per: float = 0
    pool: Self | None = None

    def observe(self, amount: float, per: float) -> None:
        self.amount = self.amount * _DECAY + amount
        self.per = self.per * _DECAY + per
        if self.pool:
            self.pool.observe(amount, per)

    @property
    def value(self) -> float:
        return self.pool.value if self.pool and not (self.amount and self.per) else self.amount / self.per


@dataclass(eq=False)
class PoolSpeeds:
    """Of all the workers that are alike. If each began with the guess, turns would flock to a new one, or shun it."""

    prefill_tokens_per_s: Rate = field(default_factory=lambda: Rate(100, 0.05))
    fetch_tokens_per_s: Rate = field(default_factory=lambda: Rate(500, 0.01))
    seconds_per_request: Rate = field(default_factory=lambda: Rate(2, 1))
