"""Reading a router's /admin routes."""

import asyncio
import os
from typing import TypeVar

import click
import msgspec

from cairn_engines.client import FAILURES, Client, ServerError, new_session

Shape = TypeVar("Shape")

_TIMEOUT_S = 30
_MAX_BYTES = 256 * 2**20
_KEY_VARIABLE = "CAIRN_API_KEY"


def read_admin(url: str, path: str, shape: type[Shape], what: str) -> Shape:
    async def read() -> bytes:
        async with new_session() as session, asyncio.timeout(_TIMEOUT_S):
            router = Client(session, url, os.environ.get(_KEY_VARIABLE, "").strip())
            async with await router.open(f"/admin/{path}") as response:
                return await response.read(_MAX_BYTES)

    try:
        return msgspec.json.decode(asyncio.run(read()), type=shape)
    except ServerError as error:
        advice = f" Put the key in {_KEY_VARIABLE}." if error.status == 401 else ""
        raise click.ClickException(error.message + advice) from error
    except FAILURES as error:
        raise click.ClickException(f"Cannot read {what} from {url}: {str(error) or 'no answer'}") from error
