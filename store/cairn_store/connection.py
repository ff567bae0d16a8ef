"""The connection to Redis, and what happens when Redis does not answer."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError

from cairn_store.link import Link, Word

log = logging.getLogger(__name__)

URL_VARIABLE = "CAIRN_REDIS_URL"
PREFIX = "cairn:v1:"
_TIMEOUT_S = 1.0
_REST_S = 1.0


class StoreUnavailable(Exception):
    pass


class Connection:
    def __init__(self, url: str, password: str | None = None) -> None:
        # The one retry replaces a pooled connection that a restart of Redis has closed.
        retry = Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError,))
        pool = BlockingConnectionPool.from_url(
            url,
            password=password,
            decode_responses=True,
            socket_timeout=_TIMEOUT_S,
            socket_connect_timeout=_TIMEOUT_S,
            retry=retry,
            timeout=_TIMEOUT_S,
        )
        self.redis = Redis.from_pool(pool)
        self._link: Link | None = None
        self._failed_at: float | None = None

    @property
    def is_up(self) -> bool:
        return self._failed_at is None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Wraps every call on `redis`."""
        self._admit()
        cancellations = _cancellations()
        try:
            yield
        except RedisError as error:
            raise self._failure(error) from error
        finally:
            # On Python 3.11, redis-py's wait_for swallows a cancellation that comes just as a send ends.
            if _cancellations() > cancellations:
                raise asyncio.CancelledError
        self._failed_at = None

    async def run(self, script: str, *arguments: Word, keys: Sequence[str] = ()) -> Any:
        """A Lua script's result. Scripts run in the order in which they were given."""
        self._admit()
        self._send(script, keys, arguments, answer := asyncio.get_running_loop().create_future())
        try:
            result = await answer
        except RedisError as error:
            raise self._failure(error) from error
        self._failed_at = None
        return result

    def post(self, script: str, *arguments: Word) -> None:
        """Without waiting: it has run once any later script has."""
        if not self.is_up:
            raise StoreUnavailable("Redis failed a moment ago")
        self._send(script, (), arguments, None)

    def _admit(self) -> None:
        """After a failure calls fail at once, all but a trial now and then, so that few requests wait."""
        if self._failed_at is not None:
            if time.monotonic() < self._failed_at + _REST_S:
                raise StoreUnavailable("Redis failed a moment ago")
            self._failed_at = time.monotonic()

    def _failure(self, error: RedisError) -> StoreUnavailable:
        if self._failed_at is None:
            log.warning("Redis is unavailable: %s", error)
        self._failed_at = time.monotonic()
        return StoreUnavailable(str(error))

    def _send(
        self, script: str, keys: Sequence[str], arguments: Sequence[Word], answer: asyncio.Future[Any] | None
    ) -> None:
        if self._link is None or self._link.closed:
            pool = self.redis.connection_pool
            self._link = Link(pool.connection_class(**pool.connection_kwargs), _TIMEOUT_S)
        if sha := self._link.scripts.get(script):
            self._link.send(("EVALSHA", sha, len(keys), *keys, *arguments), answer)
        else:
            self._link.send(("EVAL", script, len(keys), *keys, *arguments), answer)
            self._link.scripts[script] = hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()

    async def close(self) -> None:
        if self._link:
            self._link.close()
        await self.redis.aclose()


def _cancellations() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0
