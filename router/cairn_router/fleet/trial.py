"""A request that any sound worker can serve, which tells a broken worker from a harmful request."""

import uuid
from collections.abc import Callable

import msgspec

from cairn_engines import sse
from cairn_engines.adapter import Adapter, EngineRequest
from cairn_engines.client import ServerError, TooLarge
from cairn_engines.encoder import EncoderAdapter
from cairn_engines.wire import CHAT_PATH, Plan
from cairn_prompt import Json
from cairn_router.protocol.reply import Reply

_SCOPE = "_trial"
_MAX_REPLY_BYTES = 2**20
_REQUEST = {"messages": [{"role": "user", "content": "Count to twenty."}], "max_tokens": 16, "stream": True}


async def send_trial(
    engine: Adapter, model: str, decode_url: str | None = None, on_decode: Callable[[], None] = lambda: None
) -> None:
    """Raises one of `FAILURES` unless the worker gives a whole reply, or refuses the request as a sound one may.

    In a pair, `on_decode` is called once any failure would be the decode half's.
    """
    if isinstance(engine, EncoderAdapter):
        await engine.test(model)
        return
    plan, reply = Plan(_SCOPE, uuid.uuid4().hex, cold=True, one_off=True, decode_url=decode_url), Reply(chat=True)
    room = _MAX_REPLY_BYTES
    try:
        request = EngineRequest(CHAT_PATH, _REQUEST | {"model": model}, plan, on_decode_failure=on_decode)
        async with engine.decode(request) as answer:
            on_decode()
            async for payload in answer.events or sse.Events(answer.response):
                if (room := room - len(payload)) < 0:
                    raise TooLarge("Its reply", _MAX_REPLY_BYTES)
                if payload != sse.DONE:
                    reply.add(msgspec.json.decode(payload, type=Json))
    except ServerError as error:
        if error.status in (400, 429):
            return
        raise
    if reply.aborted or not reply.finished:
        raise ServerError(502, "It did not finish the reply.")
