"""The digest chain: one link for each message, which names the whole history up to it."""

from itertools import accumulate, dropwhile, takewhile
from typing import Literal

import msgspec

from cairn_prompt import Json
from cairn_prompt.canonical import (
    canonical_head,
    canonical_message,
    content_parts,
    digest,
    is_system,
    template_settings,
)
from cairn_prompt.reasoning import visible_content
from cairn_prompt.scope import CacheScope

TEXT_BLOCK_BYTES = 512
# About 1,000 tokens. What an image costs has little to do with the length of its base64.
_MEDIUM_BYTES = 4000
_MIN_SYSTEM_BLOCK_BYTES, _MAX_SYSTEM_BLOCKS = 4096, 8

ReplyKind = Literal["call", "answer"]


class Link(msgspec.Struct, frozen=True, gc=False):
    digest: str
    size: int = 0
    """Canonical bytes up to here, which stand in for tokens where no engine has counted them."""
    own: str = ""
    """The digest of its message alone."""
    reply: ReplyKind | None = None

    def then(self, data: bytes, reply: ReplyKind | None = None, size: int | None = None) -> "Link":
        own = digest(data)
        return Link(digest((self.digest + own).encode()), self.size + (size or len(data)), own, reply)

    def then_message(self, message: Json) -> "Link":
        reply: ReplyKind = "call" if message.get("tool_calls") else "answer"
        data = canonical_message(message)
        return self.then(data, reply if message["role"] == "assistant" else None, _size(message, data))

    def name(self, *words: str | bytes) -> str:
        """A digest that no link has, and that nothing with another history up to here can make."""
        return digest(b" ".join(word.encode() if isinstance(word, str) else word for word in (self.digest, *words)))


class Chain(msgspec.Struct, frozen=True):
    root: Link
    """The cache's scope and the model. Every other link descends from it, so none is shared across them."""
    system: Link
    """The settings, tools and system prompt: what conversations share without being the same one."""
    links: tuple[Link, ...]
    """One for each message after the system prompt. A message's *position* is its index here."""
    leading: tuple[str, ...] = ()
    """The digest of each message of the system prompt."""
    replies: tuple[int, ...] = ()
    """The positions of the assistant's messages."""
    stems: tuple[Link, ...] = ()
    """The settings and tools, and then each whole block of the system prompt, whose end often varies by user."""

    @property
    def start(self) -> int:
        return len(self.leading)

    @property
    def tip(self) -> Link:
        return self.links[-1] if self.links else self.system

    @property
    def is_opening(self) -> bool:
        """Whether it holds no reply of the model's: at most a canned greeting, and a last message to go on with."""
        return not any(link.reply for link in dropwhile(lambda link: link.reply == "answer", self.links[:-1]))

    def after(self, reply: Json) -> "Chain":
        links, replies = (*self.links, self.tip.then_message(reply)), (*self.replies, len(self.links))
        return Chain(self.root, self.system, links, self.leading, replies, self.stems)

    def session(self, session_id: str) -> str:
        return self.root.name("session", session_id)

    def exchange(self, position: int) -> str:
        """Names a reply by itself and the message before it, so an edit further back does not change it."""
        return self.root.name("exchange", self.links[position - 1].own if position else "", self.links[position].own)

    def reply_name(self, position: int) -> str:
        """The ids of tool calls tell replies apart. An answer could have been given in any conversation."""
        link = self.links[position]
        return self.root.name("call", link.own) if link.reply == "call" else self.exchange(position)

    def opening_names(self) -> list[str]:
        """A name for the first reply alone, which still matches after the message before it has been edited."""
        return [self.system.name("opening", self.links[position].own) for position in self.replies[:1]]


def chat_chain(scope: CacheScope, body: Json) -> Chain:
    root = _root(scope)
    head, prompt = canonical_head(body), list(takewhile(is_system, body["messages"]))
    texts = list(map(canonical_message, prompt))
    leading = tuple(map(digest, texts))
    # Settings add no size, since a template may render nothing of them.
    tools = Link(root.name("tools", head), len(head) - len(msgspec.json.encode(template_settings(body))))
    size, text = sum(map(_size, prompt, texts)), b"".join(texts)
    system = Link(root.name("head", head, *leading), tools.size + size)
    # With an image among them, a place in these bytes is no place in the prompt.
    stems = tuple(accumulate(_system_blocks(text) if size == len(text) else (), Link.then, initial=tools))
    links = tuple(accumulate(body["messages"][len(leading) :], Link.then_message, initial=system))[1:]
    replies = tuple(position for position, link in enumerate(links) if link.reply)
    return Chain(root, system, links, leading, replies, stems)


def text_chain(scope: CacheScope, prompt: object) -> Chain:
    """A raw prompt has no messages, so its links are its whole blocks: a prompt that grows keeps them."""
    root = _root(scope)
    text = msgspec.json.encode(prompt)[:-1]
    ends = range(TEXT_BLOCK_BYTES, len(text) + 1, TEXT_BLOCK_BYTES)
    blocks = [text[end - TEXT_BLOCK_BYTES : end] for end in ends] or [text]
    return Chain(root, root, tuple(accumulate(blocks, Link.then, initial=root))[1:])


def _root(scope: CacheScope) -> Link:
    return Link(digest(msgspec.json.encode([scope.tenant, scope.model])))


def _system_blocks(text: bytes) -> list[bytes]:
    """Their size is a power of two, so that prompts of about the same length are cut at the same places."""
    size = max(_MIN_SYSTEM_BLOCK_BYTES, 1 << (len(text) // _MAX_SYSTEM_BLOCKS).bit_length())
    return [text[end - size : end] for end in range(size, len(text), size)]


def _size(message: Json, canonical: bytes) -> int:
    if not isinstance(parts := message.get("content"), list):
        return len(canonical)
    if message["role"] == "assistant":  # Its reasoning is not in the canonical form.
        parts = content_parts({"content": visible_content(message)})
    media = [part for part in parts if part["type"] != "text"]
    return len(canonical) + sum(min(0, _MEDIUM_BYTES - len(msgspec.json.encode(part))) for part in media)
