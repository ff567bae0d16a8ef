"""Passing an engine's reply to the client as it comes, all but its end."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

import msgspec
from msgspec.structs import replace

from cairn_engines import sse
from cairn_engines.adapter import CannotContinue, EngineReply
from cairn_engines.client import Response, ServerError, TooLarge, parsable
from cairn_engines.wire import TokenCounts
from cairn_prompt import Json, bounded_json
from cairn_prompt.arguments import arguments_in, check_size
from cairn_router.conversation.turn import Turn
from cairn_router.protocol.errors import ApiError
from cairn_router.protocol.logprobs import asks_for_logprobs, decode_around_logprobs, pack_logprobs
from cairn_router.protocol.reply import Reply
from cairn_router.protocol.seam import Seam
from cairn_router.serving.reply_stream import ReplyStream

MAX_KEPT_BYTES = 256 * 2**20
"""Of one reply: a million chunks, or 130,000 tokens with twenty log-probabilities each. Streamed ones are not kept."""
_MIN_CHUNK_BYTES = 64
_CHUNKS_AT_A_STRETCH = 100
# Parsed, JSON can take 25 times its size, so a long reply is measured too.
_MEASURE_EVERY_BYTES = 4 * 2**20

_decode_chunk = msgspec.json.Decoder(Json | None).decode
# In a string, the closing quote of these names would be escaped.
_NOTABLE = re.compile(rb'"(?:error|finish_reason|logprobs|usage)"(?!: ?null)')


def _is_ordinary(payload: bytes) -> bool:
    """An ordinary chunk can be passed on unparsed."""
    return b'"choices"' in payload and not _NOTABLE.search(payload)


class Relay:
    """The end waits for `finish`, so that the turn is on record before the client can send the next."""

    def __init__(
        self, turn: Turn, client: ReplyStream, max_cached_tokens: int | None, seam: Seam | None = None
    ) -> None:
        self._turn, self._client, self._max_cached_tokens = turn, client, max_cached_tokens
        self.reply, self._seam = Reply(chat=turn.chat), seam
        if seam:
            self.reply.add(seam.as_chunk)
        self._streams_one = turn.stream and turn.choices == 1
        self._before_ending: Json | None = None
        self._is_between_chunks = True
        self._ending: list[bytes] = []
        self._unstreamed: Json | None = None
        self._kept_bytes = 0

    async def receive(
        self, answer: EngineReply, on_first_output: Callable[[], None], on_output: Callable[[], None]
    ) -> None:
        response = answer.response
        if self._turn.lora or self._seam:
            answer = replace(answer, amend=partial(self._amend, answer.amend))
        if response.content_type == "text/event-stream":
            await self._receive_stream(answer, on_first_output, on_output)
        elif self._turn.stream:
            raise ServerError(502, f"It answered with {response.content_type}, not a stream.")
        else:
            self._unstreamed = await self._read_whole(response)
            if answer.amend:
                answer.amend(self._unstreamed)
            self._correct_usage(self._unstreamed)
            self.reply.add_whole(self._unstreamed)
        msgspec.convert(self.reply.usage, TokenCounts)  # A chunk that was passed on unparsed may have had some.
        if self.reply.choices > self._turn.choices:  # Each is recorded with a chain as long as the history.
            raise ServerError(502, "Its reply has more choices than were asked for.")
        if self.reply.aborted:
            raise ServerError(502, "It gave up in the middle of the reply.")
        if self._unstreamed or self._kept_bytes > bounded_json.MAX_ITEMS:
            _check_arguments(self.reply.messages)

    async def finish(self) -> None:
        if self._turn.stream:
            await self._client.end_events(self._ending)
        else:
            await self._client.send_reply(self._unstreamed or self.reply.whole())

    def seam(self) -> Seam:
        """For another worker to go on, after this one has failed. Raises `CannotContinue`."""
        with suppress(msgspec.DecodeError, ServerError):
            self.reply.parse_pending()
            if self._is_between_chunks:
                return Seam(self._before_ending or self.reply.whole())
        raise CannotContinue("what the client has of it is in doubt")

    def _amend(self, engines_own: Callable[[Json], None] | None, chunk: Json) -> None:
        if engines_own:
            engines_own(chunk)
        if self._turn.lora:  # An engine knows an adapter by another name.
            chunk["model"] = self._turn.model
        if self._seam:
            self._seam.trim(chunk)

    async def _read_whole(self, response: Response) -> Json:
        if not asks_for_logprobs(self._turn.body):
            return msgspec.json.decode(parsable(await response.read()), type=Json)
        try:
            body = await response.read(MAX_KEPT_BYTES)
        except TooLarge as error:
            raise _too_many_logprobs() from error
        return decode_around_logprobs(body)

    async def _receive_stream(
        self, answer: EngineReply, on_first_output: Callable[[], None], on_output: Callable[[], None]
    ) -> None:
        reply, stream, chunks_before = self.reply, self._turn.stream, self.reply.chunks
        numbers = count(1)
        async for payload in answer.events or sse.Events(answer.response):
            on_output()
            if next(numbers) % _CHUNKS_AT_A_STRETCH == 0:  # Events that have piled up come with no pause.
                await asyncio.sleep(0)
            if payload == sse.DONE:
                continue
            if reply.chunks == chunks_before:
                on_first_output()
            if answer.amend is None and not self._ending and _is_ordinary(payload):
                self._is_between_chunks = False
                self._count(len(payload))
                reply.add_later(payload)
                due = [payload]
            else:
                due = self._take(payload, answer.amend)
            if due and stream:
                await self._client.send_events(due)
            self._is_between_chunks = True
        self._is_between_chunks = False  # If these cannot be parsed, they are lost to the record.
        reply.parse_pending()
        self._is_between_chunks = True
        if not reply.finished:
            raise ServerError(502, "Its stream ended in the middle of the reply.")

    def _take(self, payload: bytes, amend: Callable[[Json], None] | None) -> list[bytes]:
        """Returns what should go to the client now. No chunk overtakes another."""
        chunk, size = _decode_chunk(payload), len(payload)
        if not chunk:
            return []
        if chunk.get("error"):
            raise ServerError.in_stream(payload)
        if amend:
            amend(chunk)
        if self._correct_usage(chunk) or amend:
            payload = msgspec.json.encode(chunk)
        choices, dropped, ends = chunk.get("choices") or (), False, False
        for choice in choices:
            ends |= bool(choice.get("finish_reason"))
            if self._turn.stream:
                dropped |= bool(choice.pop("logprobs", None))
            else:
                pack_logprobs(choice)
        size = len(msgspec.json.encode(chunk)) if dropped else size
        self._is_between_chunks = False
        if ends and self._streams_one and not self._before_ending:
            self.reply.parse_pending()
            self._before_ending = self.reply.whole()
        self.reply.add(chunk)
        if self._turn.stream and (choices or not chunk.get("usage") or self._turn.wants_usage):
            self._ending.append(payload)
        if self.reply.finished:
            self._count(len(payload))
            return []
        self._count(size)
        due, self._ending = self._ending, []
        return due

    def _count(self, size: int) -> None:
        before = self._kept_bytes
        self._kept_bytes += max(size, _MIN_CHUNK_BYTES)
        is_due = self._kept_bytes // _MEASURE_EVERY_BYTES > before // _MEASURE_EVERY_BYTES
        measured = self.reply.memory_bytes() + sum(map(len, self._ending)) if is_due else 0
        if max(self._kept_bytes, measured) > MAX_KEPT_BYTES:
            if asks_for_logprobs(self._turn.body) and not self._turn.stream:
                raise _too_many_logprobs()
            raise TooLarge("Its reply", MAX_KEPT_BYTES)

    def _correct_usage(self, chunk: Json) -> bool:
        """An engine calls cached whatever it found in its slot, even if that was computed while the client waited."""
        if (usage := chunk.get("usage")) is None:
            return False
        cached_tokens = msgspec.convert(usage, TokenCounts).cached_tokens
        if self._max_cached_tokens is None or cached_tokens <= self._max_cached_tokens:
            return False
        usage["prompt_tokens_details"]["cached_tokens"] = self._max_cached_tokens
        chunk.pop("timings", None)  # llama.cpp's own counts, which would say otherwise
        return True


def _check_arguments(messages: list[Json]) -> None:
    """All of them are parsed together, to recognise the reply when it comes back."""
    try:
        check_size(text for message in messages for text in arguments_in(message))
    except bounded_json.TooLarge as error:
        raise ServerError(502, f"The JSON in its tool calls' arguments is too large: {error}.") from error


def _too_many_logprobs() -> ApiError:
    """The request is to blame, and would get the same from any worker."""
    cause = f"With its log-probabilities, the reply is over the limit of {MAX_KEPT_BYTES // 2**20} MiB."
    return ApiError(400, f"{cause} Set `stream`, or lower `top_logprobs` or `max_tokens`.")
