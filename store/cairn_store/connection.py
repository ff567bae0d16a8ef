"""The connection to Redis, and what happens when Redis does not answer."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError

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
        self._failed_at: float | None = None

    @property
    def is_up(self) -> bool:
        return self._failed_at is None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Wraps every call. After a failure they fail at once, all but a trial now and then, so few requests wait."""
        if self._failed_at is not None:
            if time.monotonic() < self._failed_at + _REST_S:
                raise StoreUnavailable("Redis failed a moment ago")
            self._failed_at = time.monotonic()
        cancellations = _cancellations()
        try:
            yield
        except RedisError as error:
            if self._failed_at is None:
                log.warning("Redis is unavailable: %s", error)
            self._failed_at = time.monotonic()
            raise StoreUnavailable(str(error)) from error
        finally:
            # On Python 3.11, redis-py's wait_for swallows a cancellation that comes just as a send ends.
            if _cancellations() > cancellations:
                raise asyncio.CancelledError
        self._failed_at = None

    async def close(self) -> None:
        await self.redis.aclose()


def _cancellations() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0
