"""A prompt's parts as short digests: enough to tell where the next prompt differs, with none of its text."""

from collections.abc import Mapping, Sequence
from typing import Self

import msgspec
from msgspec.structs import replace

from cairn_prompt import Json
from cairn_prompt.canonical import digest, sorted_json
from cairn_prompt.chain import Chain
from cairn_prompt.history import History
from cairn_prompt.restoration import NO_THOUGHT, StoredReply, thought_digest

# A clash only costs a wrong explanation.
_LENGTH = 8
_BYTES_PER_DIGEST = 72


class Fingerprint(msgspec.Struct, frozen=True):
    settings: str
    tools: tuple[str, ...]
    system: tuple[str, ...]
    messages: tuple[str, ...]
    thoughts: dict[int, str]
    """The reasoning that the model sees, by its message's position."""

    @classmethod
    def of(cls, history: History, chain: Chain, reasoning: Mapping[int, str]) -> Self:
        """`reasoning` is what the model sees, by its message's index."""
        settings = history.settings
        return cls(
            settings=short_digest(digest(sorted_json(settings))) if settings else "",
            tools=tuple(map(_tool_digest, history.body.get("tools") or ())),
            system=tuple(map(short_digest, chain.leading)),
            messages=tuple(short_digest(link.own) for link in chain.links),
            thoughts={index - chain.start: short_digest(thought_digest(text)) for index, text in reasoning.items()},
        )

    @property
    def memory_bytes(self) -> int:
        return _BYTES_PER_DIGEST * sum(map(len, (self.tools, self.system, self.messages, self.thoughts)))

    def after(self, stored: StoredReply, chain: Chain) -> Self:
        """The fingerprint of what the engine holds after the reply that `chain` ends with."""
        thought = {len(self.messages): short_digest(stored.thought)} if stored.thought != NO_THOUGHT else {}
        return replace(self, messages=(*self.messages, short_digest(chain.tip.own)), thoughts=self.thoughts | thought)

    def in_first_order(self, tools: Sequence[Json]) -> list[Json]:
        """The tools, reordered only if they are the same ones."""
        by_digest = dict(zip(digests := list(map(_tool_digest, tools)), tools, strict=True))
        same = sorted(digests) == sorted(self.tools) and len(by_digest) == len(tools)
        return [by_digest[one] for one in self.tools] if same else list(tools)


def short_digest(full: str) -> str:
    return full[:_LENGTH]


def _tool_digest(tool: Json) -> str:
    return short_digest(digest(msgspec.json.encode(tool)))
