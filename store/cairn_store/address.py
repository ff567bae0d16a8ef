"""From a Redis URL to a pool of connections, also where Sentinels say which server is the primary."""

import asyncio
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import BlockingConnectionPool
from redis.asyncio.connection import parse_url
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool

_SENTINEL_PORT = 26379
# Short, so that a call that meets a lost Sentinel has time to ask the next.
_SENTINEL_TIMEOUT_S = 0.4
_QUESTIONS_AT_ONCE = 16
_EXAMPLE = "redis+sentinel://one:26379,two:26379/NAME"


class _SentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """redis-py's own fails a call when all its connections are in use."""

    @cached_property
    def _asking(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(_QUESTIONS_AT_ONCE)

    async def get_master_address(self) -> Any:
        """Each new connection asks, and a Sentinel's own pool fails a call when all its connections are in use."""
        async with self._asking:
            return await super().get_master_address()  # type: ignore[no-untyped-call]

    async def aclose(self) -> None:
        await super().aclose()
        await self.sentinel_manager.aclose()


def pool_for(url: str, **settings: Any) -> BlockingConnectionPool:
    """Raises a `ValueError` that does not quote the URL, which may hold a password."""
    scheme, _, rest = url.partition("://")
    if scheme.lower() in ("redis+sentinel", "rediss+sentinel"):
        return _through_sentinels(scheme.lower().removesuffix("+sentinel"), rest, settings)
    if scheme.lower() not in ("redis", "rediss", "unix"):
        raise ValueError(
            "its URL must start with redis://, rediss://, redis+sentinel://, rediss+sentinel:// or unix://"
        )
    return BlockingConnectionPool.from_url(url, **settings)


def _through_sentinels(scheme: str, rest: str, settings: dict[str, Any]) -> _SentinelPool:
    location, _, query = rest.partition("?")
    authority, _, path = location.partition("/")
    login, _, hosts = authority.rpartition("@")
    name, _, database = path.partition("/")
    try:
        parts = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
        sentinels = [(part.hostname or "", part.port or _SENTINEL_PORT) for part in parts]
    except ValueError:
        sentinels = []
    if not (name and sentinels and all(host for host, _ in sentinels)):
        raise ValueError(f"its URL must have each Sentinel's address, and the primary's name, as in {_EXAMPLE}")

    given: dict[str, Any] = dict(parse_url(f"redis://{login}@/{database}?{query}"))
    tls = {key: value for key, value in given.items() if key.startswith("ssl_")} | {"ssl": scheme == "rediss"}
    own_login = {key: given.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _SENTINEL_TIMEOUT_S)
    manager = Sentinel(sentinels, sentinel_kwargs=own_login | tls | timeouts)
    return _SentinelPool(unquote(name), manager, **settings | given | tls)  # type: ignore[no-untyped-call]
