"""/v1/embeddings and /v1/rerank: their requests, cut into batches, and their replies. Pure."""

import base64
from array import array
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec

from cairn_engines.encoder import Batch
from cairn_engines.wire import EMBEDDINGS_PATH, RERANK_PATH
from cairn_prompt import Json
from cairn_router.protocol.errors import ApiError
from cairn_router.protocol.validation import short_message

MAX_TEXTS, MAX_CHARACTERS = 2048, 4_000_000
# A batch is what waits in the fair queue, so a large request takes turns with other teams'.
_BATCH_TEXTS, _BATCH_CHARACTERS = 64, 2**16

_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_CHARACTERS)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    text: _Text


class Encoding(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A field that Cairn does not know is refused, since an engine might have answered otherwise with it."""

    model: str
    user: str = ""
    cache_salt: str = ""
    """It has no effect, as nothing is cached."""

    def batches(self) -> Iterator[Batch]:
        raise NotImplementedError

    def keep(self, values: list[float]) -> msgspec.Raw:
        """One text's result, as the reply has it."""
        raise NotImplementedError

    def reply(self, request_id: str, results: Sequence[msgspec.Raw]) -> Json:
        raise NotImplementedError


class _Embeddings(Encoding, kw_only=True):
    input: _Text | Annotated[list[_Text], msgspec.Meta(min_length=1, max_length=MAX_TEXTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Positive | None = None

    def batches(self) -> Iterator[Batch]:
        texts = [self.input] if isinstance(self.input, str) else self.input
        return (Batch(part, dimensions=self.dimensions) for part in _split(texts))

    def keep(self, values: list[float]) -> msgspec.Raw:
        if self.dimensions not in (None, len(values)):  # llama.cpp ignores the field.
            raise ApiError(400, f"The model's embeddings have {len(values)} dimensions. Leave out `dimensions`.")
        packs = self.encoding_format == "base64"
        return msgspec.Raw(msgspec.json.encode(base64.b64encode(array("f", values)).decode() if packs else values))

    def reply(self, request_id: str, results: Sequence[msgspec.Raw]) -> Json:
        data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(results)]
        return {"object": "list", "data": data}


class _Rerank(Encoding, kw_only=True):
    query: _Text
    documents: Annotated[list[_Text | _Document], msgspec.Meta(min_length=1, max_length=MAX_TEXTS)]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    return_documents: bool = True

    @property
    def texts(self) -> list[str]:
        return [one if isinstance(one, str) else one.text for one in self.documents]

    def batches(self) -> Iterator[Batch]:
        return (Batch(part, self.query) for part in _split(self.texts, len(self.query)))

    def keep(self, values: list[float]) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(values[0]))

    def reply(self, request_id: str, results: Sequence[msgspec.Raw]) -> Json:
        scores, texts = [float(bytes(one)) for one in results], self.texts
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        ranked = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index in best
        ]
        return {"id": request_id, "results": ranked}


ENCODINGS: dict[str, type[Encoding]] = {EMBEDDINGS_PATH: _Embeddings, RERANK_PATH: _Rerank}


def read_encoding(path: str, document: Any) -> Encoding:
    if isinstance(document, dict):
        document = {name: value for name, value in document.items() if value is not None}
        if isinstance(given := document.get("input"), list) and given and isinstance(given[0], int | list):
            # LangChain sends those of OpenAI's tokenizer, which any other model would take for other words.
            cause = "`input` must be text, not token ids."
            raise ApiError(400, f"{cause} In LangChain, set check_embedding_ctx_length=False.")
    try:
        request = msgspec.convert(document, ENCODINGS[path])
    except msgspec.ValidationError as error:
        raise ApiError(400, f"The request is not valid: {short_message(error)}.") from error
    if sum(map(count_characters, request.batches())) > MAX_CHARACTERS:
        cause = f"The texts, with the query once for each, are over {MAX_CHARACTERS:,} characters."
        raise ApiError(400, f"{cause} Split the request.")
    return request


def count_characters(batch: Batch) -> int:
    return sum(len(text) + len(batch.query or "") for text in batch.texts)


def _split(texts: Sequence[str], added_characters: int = 0) -> Iterator[Sequence[str]]:
    start = size = 0
    for end, text in enumerate(texts):
        size += len(text) + added_characters
        if end > start and (end - start == _BATCH_TEXTS or size > _BATCH_CHARACTERS):
            yield texts[start:end]
            start, size = end, len(text) + added_characters
    yield texts[start:]
