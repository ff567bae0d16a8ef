"""A server that embeds or reranks. It keeps no state between requests, so one adapter does for every engine."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

from cairn_engines.client import CONTEXT_EXCEEDED, Client, ServerError
from cairn_engines.models import listed_models
from cairn_engines.openai.adapter import OpenAiAdapter
from cairn_engines.watchdog import Watchdog
from cairn_engines.wire import EMBEDDINGS_PATH, MAX_INDEX, RERANK_PATH, Count, Status

# Enough batches to keep an engine busy, and few enough that the rest wait in the fair queue.
_SLOTS = 8


class Batch(NamedTuple):
    texts: Sequence[str]
    query: str | None = None
    """What the texts are ranked against. Without one, they are embedded."""
    dimensions: int | None = None


class Encoded(NamedTuple):
    values: list[list[float]]
    """For each text in order, its embedding, or its score alone."""
    tokens: int | None


class _Usage(msgspec.Struct):
    prompt_tokens: Count | None = None


class _Item(msgspec.Struct):
    index: Annotated[int, msgspec.Meta(ge=0, le=MAX_INDEX)]
    embedding: list[float] = []
    relevance_score: float | None = None

    @property
    def values(self) -> list[float]:
        return self.embedding if self.relevance_score is None else [self.relevance_score]


class _Answer(msgspec.Struct):
    data: list[_Item] = []
    results: list[_Item] = []
    usage: _Usage = msgspec.field(default_factory=_Usage)


class EncoderAdapter(OpenAiAdapter):
    def __init__(self, client: Client, *, reranks: bool) -> None:
        super().__init__(client)
        self._test = Batch(["a"], "a" if reranks else None)
        self._watchdog, self._answers, self._open = Watchdog(), 0, 0

    async def status(self) -> Status:
        model = (await listed_models(self._client))[0].id
        self._watchdog.check(self._answers, self._open > 0, lambda: self.test(model))
        return Status(model=model, slots=_SLOTS)

    async def test(self, model: str) -> None:
        """A request that any sound server answers."""
        await self.encode(model, self._test)

    async def encode(self, model: str, batch: Batch) -> Encoded:
        self._watchdog.asked()
        self._open += 1
        try:
            answer = await self._client.read(*_request(model, batch))
        except ServerError as error:
            if error.code != CONTEXT_EXCEEDED:
                raise
            # llama.cpp calls it a fault of its own.
            raise ServerError(400, f"A text is longer than the model takes: {error.message}", error.code) from error
        finally:
            self._open -= 1
        self._answers += 1
        return _read(answer, len(batch.texts))


def _request(model: str, batch: Batch) -> tuple[str, object]:
    if batch.query is not None:
        return RERANK_PATH, {"model": model, "query": batch.query, "documents": batch.texts, "return_documents": False}
    dimensions = {"dimensions": batch.dimensions} if batch.dimensions else {}
    return EMBEDDINGS_PATH, {"model": model, "input": batch.texts, **dimensions}


def _read(document: bytes, count: int) -> Encoded:
    answer = msgspec.json.decode(document, type=_Answer)
    found = {item.index: item.values for item in (*answer.data, *answer.results)}
    if not all(map(found.get, range(count))):
        raise ServerError(502, "Its answer leaves out some of the texts.")
    return Encoded([found[index] for index in range(count)], answer.usage.prompt_tokens)
