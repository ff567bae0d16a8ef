"""The collector counts objects and not bytes, so a request must leave no cycle that holds its body."""

import asyncio
import gc
import weakref
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from cairn_engines.client import ServerError
from cairn_engines.sglang.pair import together
from cairn_engines.wire import CHAT_PATH
from cairn_router.api.inference import Inference
from cairn_router.protocol.errors import ApiError, over_limit
from cairn_router.scheduling.body_budget import BodyBudget
from cairn_router.scheduling.shedding import LoadShedder
from cairn_router.serving.retries import Retries
from cairn_store.catalog import ADMIN


class Body:
    pass


async def left(body):
    async def waiting(body):
        await asyncio.Event().wait()

    async with asyncio.timeout(0):
        await LoadShedder().run("a", waiting(body))


async def refused_by_half_of_a_pair(body):
    async def refusing(body):
        raise ServerError(400, "No.")

    await together(asyncio.Event().wait(), refusing(body))


async def refused_by_a_busy_worker(body):
    standby = SimpleNamespace(wait=lambda *_: asyncio.sleep(0))
    retries = Retries(MagicMock(), MagicMock(committed=False), MagicMock(), MagicMock(), standby)
    async with retries.on_failure_of(MagicMock()):
        raise ServerError(429, "Busy.")
    await retries.wait_for_worker()


@pytest.mark.parametrize("ending", [left, refused_by_half_of_a_pair, refused_by_a_busy_worker])
async def test_a_body_is_freed_as_its_request_ends(ending, caplog):
    caplog.set_level("ERROR")  # pytest would keep a logged error.

    async def request():
        with suppress(TimeoutError, ServerError, ApiError):
            await ending(bodies.pop())
            pytest.fail("It was to end in an error.")

    bodies = [Body()]
    body = weakref.ref(bodies[0])
    gc.disable()
    try:
        await asyncio.create_task(request())
        assert body() is None
    finally:
        gc.enable()


async def test_a_body_is_freed_before_its_refusal_is_written(monkeypatch):
    async def refusing(*_):
        _body = bodies.pop()
        raise over_limit("No.", "bodies", 7)

    async def receive():
        return {"type": "http.request", "body": b"", "more_body": False}

    async def send(message):
        if "status" in message:
            seen.append((message["status"], dict(message["headers"])[b"retry-after"], body()))

    bodies, seen = [Body()], []
    body = weakref.ref(bodies[0])
    monkeypatch.setattr(Inference, "_generate", refusing)
    auth, budget = SimpleNamespace(admit=lambda *_: ADMIN), BodyBudget(SimpleNamespace(deployments=()))
    scope = {"type": "http", "path": CHAT_PATH, "query_string": b"", "headers": []}
    await Inference(auth, None, budget, LoadShedder(), None, None, None)(scope, receive, send)
    assert seen == [(429, b"7", None)]
