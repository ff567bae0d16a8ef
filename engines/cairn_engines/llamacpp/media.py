"""Images and other media in a prompt's tokens.

The engine alone knows how many tokens an image takes, and saves each as -1. Here an image is one *stand-in*: a
negative token made from its digest. So a snapshot is a prefix only of prompts with the same images. The engine
compares its own hashes too, so a clash of stand-ins costs only time.
"""

import zlib
from collections.abc import Sequence
from itertools import groupby

from cairn_engines.client import ServerError
from cairn_prompt import Json
from cairn_prompt.bounded_json import text_of
from cairn_prompt.canonical import content_parts

_SAVED = -1


def media_of(chat: Json) -> list[str]:
    """The base64 of each, in the order in which the engine takes them."""
    parts = (part for message in chat["messages"] for part in content_parts(message))
    sources = (part.get(part["type"]) for part in parts)
    urls = (source.get("url") or source.get("data") for source in sources if isinstance(source, dict))
    found = [text_of(url) for url in urls if url]
    if any(url.startswith(("http:", "https:")) for url in found):
        raise ServerError(400, "llama.cpp takes an image only as a data: URL. Send the file inline, in base64.")
    return [url.rpartition(",")[2] for url in found]


def stand_in(data: str) -> int:
    return _SAVED - 1 - zlib.crc32(data.encode()) // 4


def text_runs(tokens: Sequence[int]) -> list[list[int]]:
    """The tokens before, between and after the stand-ins."""
    runs: list[list[int]] = [[]]
    for token in tokens:
        if token < 0:
            runs.append([])
        else:
            runs[-1].append(token)
    return runs


def with_stand_ins(saved: list[int], prompt: list[int]) -> list[int] | None:
    """The tokens that the engine saved for this prompt and what it sampled after it. None if they are another's."""
    first, *_, last = text_runs(prompt)
    tail = [list(run) for _, run in groupby(saved, key=lambda token: token == _SAVED)][-1]
    if saved[: len(first)] != first or _SAVED not in saved:
        return None
    # The engine closes an image with tokens of its own.
    start = next((start for start in range(len(tail)) if tail[start : start + len(last)] == last), None)
    return None if start is None else prompt + tail[start + len(last) :]
