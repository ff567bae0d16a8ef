"""A simulated worker's prefix cache: bounded, and least recently used first. Pure."""

from collections import OrderedDict

from cairn_bench.trace.traffic import Request


class Cache:
    def __init__(self, capacity_tokens: int | None, *, hybrid: bool) -> None:
        self._capacity_tokens, self._hybrid = capacity_tokens, hybrid
        # The tokens held of each part. A prefix is always newer than what follows it, so prompts go from their ends.
        self._held: OrderedDict[int, int] = OrderedDict()
        self._checkpoints: set[int] = set()
        self.tokens = self.written_tokens = 0

    def reusable(self, request: Request) -> int:
        """A hybrid model cannot rewind its state, so it resumes only from a checkpoint."""
        reached = checkpoint = 0
        for part in request.prompt:
            reached += self._held.get(part.id, 0)
            if reached < part.end:
                break
            if part.id in self._checkpoints:
                checkpoint = reached
        return checkpoint if self._hybrid else reached

    def keep(self, request: Request, tokens: int) -> None:
        """Caches the prompt's first `tokens`, with checkpoints at their end and at the end of the system prompt."""
        for part in reversed(request.prompt):
            if part.start < tokens:
                before = self._held.pop(part.id, 0)
                self._held[part.id] = held = max(before, min(part.end, tokens) - part.start)
                self.tokens += held - before
                self.written_tokens += held - before
                at_the_end = part.end == tokens or (tokens == request.tokens and part in request.parts[-1:])
                if part.end <= tokens and (part.system or at_the_end):
                    self._checkpoints.add(part.id)
        self._evict()

    def _evict(self) -> None:
        while self._capacity_tokens is not None and (excess := self.tokens - self._capacity_tokens) > 0:
            oldest, held = next(iter(self._held.items()))
            self._checkpoints.discard(oldest)
            self.tokens -= min(held, excess)
            if held > excess:
                self._held[oldest] -= excess
            else:
                del self._held[oldest]
