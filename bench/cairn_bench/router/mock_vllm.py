"""A mock of vLLM with the NIXL connector. It computes nothing, but takes and gives token ids as the real one does."""

import asyncio
import re
import sys
import zlib
from functools import lru_cache
from itertools import chain

import msgspec
from aiohttp import web

from cairn_bench.router.mock import MODEL, THOUGHT, chunk, numbers_for, pace_of, serve
from cairn_engines import sse
from cairn_engines.wire import CHAT_PATH, COMPLETIONS_PATH
from cairn_prompt import Json

_VOCABULARY = 32_000
_WORD = re.compile(r"</?\w*>| ?\w{1,8}|\s+|.")
_METRICS = "\nvllm:nixl_xfer_time_seconds_count 0\nvllm:prompt_tokens_total {}\n"
_WHOLE_REPLY: Json = {
    "choices": [{"text": "", "token_ids": [0] * 3}],
    "kv_transfer_params": {"do_remote_prefill": True},
}
_words: dict[int, str] = {}


@lru_cache(_VOCABULARY)
def _token(word: str) -> int:
    _words[token := zlib.crc32(word.encode()) % _VOCABULARY] = word
    return token


@lru_cache(4096)
def _tokens(text: str) -> list[int]:
    return list(map(_token, _WORD.findall(text)))


def _rendered(messages: list[Json]) -> list[int]:
    """Like Qwen's template, it shows the reasoning after the newest user message."""
    asked = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    texts = []
    for index, message in enumerate(messages):
        thought = f"<think>{message['reasoning']}</think>" if index > asked and message.get("reasoning") else ""
        texts.append(f"<{message['role']}>{thought}{message.get('content') or ''}{message.get('tool_calls') or ''}</>")
    return list(chain.from_iterable(map(_tokens, [*texts, "<assistant><think>"])))


class _Worker:
    def __init__(self, port: int) -> None:
        self._numbers, self._computed = numbers_for(port), 0

    async def render(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read())
        tokens = body.get("kv_transfer_params", {}).get("prompt_token_ids") or _rendered(body["messages"])
        return web.Response(body=msgspec.json.encode({"token_ids": tokens}), content_type="application/json")

    async def detokenize(self, request: web.Request) -> web.Response:
        return web.json_response({"prompt": "".join(_words.get(one, "?") for one in (await request.json())["tokens"])})

    async def generate(self, request: web.Request) -> web.StreamResponse:
        raw, number = await request.read(), next(self._numbers)
        body, is_chat = msgspec.json.decode(raw), request.path == CHAT_PATH
        prompt = body["kv_transfer_params"]["prompt_token_ids"] if is_chat else body["prompt"]
        self._computed += len(prompt)
        if not body.get("stream"):
            return web.json_response(
                _WHOLE_REPLY | {"usage": {"prompt_tokens_details": {"cached_tokens": len(prompt)}}}
            )

        def event(delta: Json, tokens: list[int] | None, finish_reason: str | None = None, **fields: object) -> bytes:
            choice: Json = {"index": 0, "logprobs": None, "finish_reason": finish_reason, "token_ids": tokens}
            choice, fields = (choice | {"delta": delta}, fields) if is_chat else (choice | {"text": ""} | fields, {})
            return sse.event(chunk(number, "chat.completion.chunk", choices=[choice], **fields))

        reply, gap_s = [("reasoning", THOUGHT), ("content", f"Go on with step {number}.")] if is_chat else [], 0.0
        if is_chat and (pace := pace_of(raw)):
            reply, gap_s = [("content", " word" * (pace[0] - 2))], pace[1]
        events = [event({field: word}, [_token(word)]) for field, text in reply for word in _WORD.findall(text)]
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": len(events),
            "total_tokens": len(prompt) + len(events),
        }
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        echo = prompt if body.get("return_token_ids") else None
        await response.write(event({"role": "assistant", "content": ""}, None, prompt_token_ids=echo))
        while gap_s and events:
            await response.write(events.pop(0))
            await asyncio.sleep(gap_s)
        ending = sse.events([chunk(number, "chat.completion.chunk", choices=[], usage=usage), sse.DONE])
        await response.write_eof(b"".join(events) + event({}, _tokens("</>"), "stop") + ending)
        return response

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": 2**18}]})

    async def metrics(self, _: web.Request) -> web.Response:
        return web.Response(text=_METRICS.format(self._computed))


def main() -> None:
    worker = _Worker(port := int(sys.argv[1]))
    routes = [web.post(path, worker.generate) for path in (CHAT_PATH, COMPLETIONS_PATH)]
    routes += [web.post(CHAT_PATH + "/render", worker.render), web.post("/detokenize", worker.detokenize)]
    serve(port, [*routes, web.get("/v1/models", worker.models), web.get("/metrics", worker.metrics)])


if __name__ == "__main__":
    main()
