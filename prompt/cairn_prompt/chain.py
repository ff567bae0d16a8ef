"""The digest chain: one link for each message, which names the whole history up to it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

import msgspec

from cairn_prompt import Json
from cairn_prompt.canonical import canonical_head, canonical_message, is_system

TEXT_BLOCK_BYTES = 512


@dataclass(frozen=True, slots=True)
class Link:
    digest: str
    size: int
    """Canonical bytes up to here, which stand in for tokens where no engine has counted them."""

    def then(self, data: bytes) -> "Link":
        return Link(hashlib.sha256(self.digest.encode() + data).hexdigest()[:32], self.size + len(data))


@dataclass(frozen=True, slots=True)
class Chain:
    root: Link
    """The team and model. Every other link descends from it, so none is shared across them."""
    system: Link
    """The settings, tools and system prompt: what conversations share without being the same one."""
    links: tuple[Link, ...]
    """One for each message after the system prompt."""

    @property
    def tip(self) -> Link:
        return self.links[-1] if self.links else self.system

    def after(self, reply: Json) -> Link:
        return self.tip.then(canonical_message(reply))

    def session(self, session_id: str) -> str:
        return self.root.then(b"session " + session_id.encode()).digest


def chat_chain(team: str, model: str, body: Json) -> Chain:
    root = _root(team, model)
    system = root.then(canonical_head(body))
    leading = list(takewhile(is_system, body["messages"]))
    for message in leading:
        system = system.then(canonical_message(message))
    return Chain(root, system, _follow(system, map(canonical_message, body["messages"][len(leading) :])))


def text_chain(team: str, model: str, prompt: object) -> Chain:
    """A raw prompt has no messages, so its links are its whole blocks: a prompt that grows keeps them."""
    root = _root(team, model)
    text = msgspec.json.encode(prompt)[:-1]
    ends = range(TEXT_BLOCK_BYTES, len(text) + 1, TEXT_BLOCK_BYTES)
    blocks = [text[end - TEXT_BLOCK_BYTES : end] for end in ends] or [text]
    return Chain(root, root, _follow(root, blocks))


def _root(team: str, model: str) -> Link:
    return Link(Link("", 0).then(msgspec.json.encode([team, model])).digest, 0)


def _follow(link: Link, items: Iterable[bytes]) -> tuple[Link, ...]:
    links = []
    for item in items:
        link = link.then(item)
        links.append(link)
    return tuple(links)
