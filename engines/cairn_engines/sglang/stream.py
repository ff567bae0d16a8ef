"""Taking the sampled token ids out of a chat's stream."""

from collections.abc import AsyncIterable, AsyncIterator

import msgspec

from cairn_prompt import Json

_FIELD = "return_output_ids_in_sglext"
_MAX_SAMPLED = 2**21


class _Extension(msgspec.Struct):
    output_ids: list[list[int]] = []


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
        self.ids: list[int] = []

    async def taken_from(self, events: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        async for payload in events:
            # In a string, these quotes would be escaped.
            if b'"output_ids":' in payload and (extension := msgspec.json.decode(payload, type=_Chunk).sglext):
                self.ids = next(iter(extension.output_ids), [])[:_MAX_SAMPLED]
                if not self._is_for_client:
                    continue
            yield payload
