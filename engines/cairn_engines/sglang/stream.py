"""Taking the sampled token ids out of a chat's stream."""

from array import array
from collections.abc import AsyncIterable, AsyncIterator

import msgspec

from cairn_engines.tokens import MAX_SAMPLED, TokenId
from cairn_prompt import Json

_FIELD = "return_output_ids_in_sglext"


class _Extension(msgspec.Struct):
    output_ids: list[list[TokenId]] = []


class _Chunk(msgspec.Struct):
    sglext: _Extension | None = None


class SampledIds:
    def __init__(self, body: Json) -> None:
        # The extension's fields share one chunk, which stays if the client asked for any of them.
        self._is_for_client = any(
            value and name.startswith("return_") and name.endswith(("_in_sglext", "_details"))
            for name, value in body.items()
        )
        self.asking = {_FIELD: True}
        self.ids = array("I")

    async def taken_from(self, events: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        async for payload in events:
            if not self._take(payload) or self._is_for_client:
                yield payload

    def _take(self, payload: bytes) -> bool:
        # In a string, these quotes would be escaped.
        if b'"output_ids":' not in payload or not (extension := msgspec.json.decode(payload, type=_Chunk).sglext):
            return False
        self.ids = array("I", next(iter(extension.output_ids), [])[:MAX_SAMPLED])
        return True
