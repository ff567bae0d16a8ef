"""The HTTP API of a llama.cpp server, embedded or stock."""

import textwrap
from collections.abc import AsyncGenerator, Sequence

import msgspec

from cairn_engines import sse
from cairn_engines.client import Client, ServerError, Session
from cairn_engines.llamacpp.media import media_of, stand_in, text_runs
from cairn_prompt import Json
from cairn_prompt.bounded_json import text_of

RENDERER_ROUTES = {"/apply-template": "POST", "/tokenize": "POST", "/detokenize": "POST", "/props": "GET"}
"""They change nothing in the server, so Cairn's worker passes them on."""


class LlamaCpp(Client):
    def __init__(self, session: Session, url: str, token: str) -> None:
        super().__init__(session, url, token)
        # The server closes a connection after every stream, though it has promised to keep it.
        self._headers["Connection"] = "close"

    async def apply_template(self, chat: Json) -> str:
        try:
            return text_of((await self.call("/apply-template", chat))["prompt"])
        except ServerError as error:
            if error.status != 500:
                raise
            # Rendering depends on nothing but the request. The cause may follow a trace of the template.
            cause = textwrap.shorten(error.message.rpartition("\nError: ")[2], 200)
            raise ServerError(400, f"The model cannot render this request: {cause}") from error

    async def tokenize(self, text: str, *, starts_prompt: bool = True) -> list[int]:
        tokens: list[int] = (await self.call("/tokenize", {"content": text, "add_special": starts_prompt}))["tokens"]
        return tokens

    async def spell(self, tokens: list[int]) -> str:
        return text_of((await self.call("/detokenize", {"tokens": tokens}))["content"])

    async def template_text(self) -> str:
        return text_of((await self.call("/props")).get("chat_template", ""))

    async def count_tokens(self, text: str) -> int:
        return len(await self.tokenize(text, starts_prompt=False))

    async def render(self, chat: Json) -> list[int]:
        text, media = await self.apply_template(chat), media_of(chat)
        first, *rest = text.split(await self._media_marker()) if media else [text]
        if len(rest) != len(media):
            raise ServerError(400, f"The chat template renders {len(rest)} of the request's {len(media)} images.")
        tokens = await self.tokenize(first)
        for data, piece in zip(media, rest, strict=True):
            tokens += [stand_in(data), *await self.tokenize(piece, starts_prompt=False)]
        return tokens

    async def prefill(
        self, slot: int, tokens: list[int], media: Sequence[str] = (), *, reuse: bool = True
    ) -> AsyncGenerator[int, None]:
        """Leave exactly these tokens in the slot. Yields how many it holds: first what it reused, then each batch.

        Closing the generator stops the server, which keeps what it has computed.
        """
        prompt = await self._with_media(tokens, media) if media and min(tokens) < 0 else tokens
        body = {"prompt": prompt, "id_slot": slot, "n_predict": 0, "cache_prompt": reuse, "response_fields": ["stop"]}
        async with await self.open("/completion", body | {"stream": True, "return_progress": True}) as response:
            async for payload in sse.Events(response):
                update = msgspec.json.decode(payload)
                if "error" in update:
                    raise ServerError.parse(500, payload)
                if "prompt_progress" in update:
                    yield update["prompt_progress"]["processed"]

    async def save(self, slot: int, filename: str) -> int:
        """Returns the bytes that it wrote. It does not notice if the last of them found the disk full."""
        return int((await self.call(f"/slots/{slot}?action=save", {"filename": filename}))["n_written"])

    async def restore(self, slot: int, filename: str) -> None:
        await self.read(f"/slots/{slot}?action=restore", {"filename": filename})

    async def erase(self, slot: int) -> None:
        await self.read(f"/slots/{slot}?action=erase", {})

    async def _with_media(self, tokens: list[int], media: Sequence[str]) -> Json:
        """The server takes media only beside text, to which it adds any BOS token itself."""
        runs = text_runs(tokens[len(await self.tokenize("")) :])
        pieces = [await self.spell(run) for run in runs]
        return {"prompt_string": (await self._media_marker()).join(pieces), "multimodal_data": media[: len(runs) - 1]}

    async def _media_marker(self) -> str:
        return text_of((await self.call("/props"))["media_marker"])
