"""Log-probabilities are most of a reply that has them. They are kept as JSON text, a tenth of their size as objects."""

import msgspec

from cairn_engines.client import TooLarge
from cairn_prompt import Json

_FIELDS = frozenset({"logprobs", "prompt_logprobs"})

_MAX_OTHER_BYTES = 8 * 2**20

_Unparsed = dict[str, msgspec.Raw]


class _Choice(msgspec.Struct, gc=False):
    finish_reason: str | None
    logprobs: msgspec.Raw = msgspec.Raw()
    prompt_logprobs: msgspec.Raw = msgspec.Raw()


class _Outline(msgspec.Struct):
    choices: list[_Choice] = []
    prompt_logprobs: msgspec.Raw = msgspec.Raw()


def asks_for_logprobs(body: Json) -> bool:
    """In /v1/completions, 0 asks for those of the sampled tokens."""
    return any(body.get(name) is not None and body[name] is not False for name in (*_FIELDS, "n_probs"))


def decode_around_logprobs(body: bytes) -> Json:
    """Decodes a whole reply, but leaves its log-probabilities as text."""
    outline = msgspec.json.decode(body, type=_Outline)
    size = len(outline.prompt_logprobs) + sum(len(one.logprobs) + len(one.prompt_logprobs) for one in outline.choices)
    if len(body) - size > _MAX_OTHER_BYTES:
        raise TooLarge("Beside log-probabilities, its answer", _MAX_OTHER_BYTES)
    fields = msgspec.json.decode(body, type=_Unparsed)
    choices = msgspec.json.decode(fields.pop("choices", b"[]"), type=list[_Unparsed])
    return _decoded(fields) | {"choices": list(map(_decoded, choices))}


def pack_logprobs(choice: Json) -> None:
    """Encodes each entry of a chunk's choice. The lists stay lists, to be joined with those of the other chunks."""
    if isinstance(logprobs := choice.get("logprobs"), dict):
        for name, entries in logprobs.items():
            if isinstance(entries, list):
                # A copy, since the encoder leaves spare room that nothing can measure.
                logprobs[name] = [msgspec.Raw(bytes(memoryview(msgspec.json.encode(entry)))) for entry in entries]


def _decoded(fields: _Unparsed) -> Json:
    return {name: text if name in _FIELDS else msgspec.json.decode(text) for name, text in fields.items()}
