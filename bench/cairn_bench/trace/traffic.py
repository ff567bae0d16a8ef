"""From recordings to the requests of one run. Pure.

A prompt is cut into parts wherever any prompt ends or two diverge. Caches hold parts, and the router sees messages.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from typing import NamedTuple

from cairn_bench.trace.formats import Entry, Recording
from cairn_prompt import Json

# A few pauses last all night, and would leave most of a run idle.
_MAX_PAUSE_S = 300
# Clients move a marker from one turn's last blocks to the next's.
_REWRITTEN_BLOCKS = 2


class Part(NamedTuple):
    id: int
    """Equal ids mean an equal prefix."""
    start: int
    end: int
    system: bool
    answered: bool
    """Some prompt's whole blocks end here."""


@dataclass(frozen=True, eq=False)
class Request:
    time_s: float
    parts: tuple[Part, ...]
    tail: Part | None
    """The last block, if it is partial. The next turn has another in its place."""
    output_tokens: int
    agent: bool
    follows: "Request | None"
    """The request whose reply must end before this one is sent."""

    @property
    def prompt(self) -> tuple[Part, ...]:
        return (*self.parts, self.tail) if self.tail else self.parts

    @property
    def tokens(self) -> int:
        return self.prompt[-1].end

    def messages(self, text: Callable[[Part], str]) -> list[Json]:
        """A trace gives no ids to a reply, so its tokens are in the part after it, and it stands here as a word."""
        opened = bool(self.parts) and not self.parts[-1].system
        parts = self.parts if opened else self.prompt
        messages: list[Json] = []
        for part in parts:
            messages.append({"role": "system" if part.system else "user", "content": text(part)})
            if part.answered and not part.system and part is not parts[-1]:
                messages.append(self.reply(part))
        return messages

    def reply(self, to: Part | None = None) -> Json:
        return {"role": "assistant", "content": str((to or (self.parts or self.prompt)[-1]).id)}


def arrange(recordings: Sequence[Recording], copies: int, window_s: float, seed: int) -> list[Request]:
    """The requests in order of time. Each agent's conversation is played `copies` times, from random starts."""
    rng, ids = random.Random(seed), count()
    requests: list[Request] = []
    for recording in recordings:
        entries = sorted(recording.entries, key=lambda entry: entry.time_s)
        cuts = _cuts(recording, entries)
        times = [entry.time_s for entry in entries]
        pauses = [min(later - earlier, _MAX_PAUSE_S) for earlier, later in pairwise(times)]
        for _ in range(copies if recording.agent else 1):
            if recording.agent:
                times = list(accumulate(pauses, initial=rng.uniform(0, window_s)))
            requests += _requests(recording, list(zip(times, entries, cuts, strict=False)), ids)
    return sorted(requests, key=lambda request: request.time_s)


def new_tokens(requests: Sequence[Request]) -> list[int]:
    """The tokens that each request would compute with one endless cache. The sum is the working set."""
    seen: set[Part] = set()
    counts = []
    for request in requests:
        counts.append(sum(part.end - part.start for part in request.prompt if part not in seen))
        seen.update(request.prompt)
    return counts


def _whole_blocks(recording: Recording, entry: Entry) -> list[int]:
    return entry.blocks[: entry.tokens // recording.block_tokens]


def _cuts(recording: Recording, entries: Sequence[Entry]) -> list[list[tuple[int, bool]]]:
    """For each prompt, after how many blocks each of its parts ends, and whether some prompt ends there too."""
    prompts = [_whole_blocks(recording, entry) for entry in entries]
    uses = Counter(block for blocks in prompts for block in blocks)
    ends = {blocks[-1] for blocks in prompts if blocks}
    return [
        [
            (number, block in ends)
            for number, (block, following) in enumerate(pairwise([*blocks, None]), 1)
            if following is None or block is None or uses[block] != uses[following] or number == recording.system_blocks
        ]
        for blocks in prompts
    ]


def _requests(
    recording: Recording, timed: Sequence[tuple[float, Entry, list[tuple[int, bool]]]], ids: Iterator[int]
) -> Iterator[Request]:
    size = recording.block_tokens
    known: dict[tuple[int | None, int], Part] = {}
    newest: dict[Part, Request] = {}
    for time_s, entry, cuts in timed:
        parts, start = [], 0
        for number, answered in cuts:
            part = Part(next(ids), start, number * size, number <= recording.system_blocks, answered)
            parts.append(known.setdefault((entry.blocks[number - 1], part.end), part))
            start = part.end
        tail = Part(next(ids), start, entry.tokens, system=False, answered=False) if start < entry.tokens else None
        if tail and len(entry.blocks) * size > start:
            tail = known.setdefault((entry.blocks[-1], tail.end), tail)

        shared = next((part for part in reversed(parts) if part in newest and not part.system), None)
        earlier = newest[shared] if shared else None
        if shared and earlier and not earlier.parts[-1].end - _REWRITTEN_BLOCKS * size <= shared.end < start:
            earlier = None
        request = Request(time_s, tuple(parts), tail, entry.output_tokens, recording.agent, earlier)
        newest.update(dict.fromkeys(parts, request))
        yield request
