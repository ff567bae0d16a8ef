"""The connection to Redis, and what happens when Redis does not answer."""

import asyncio
import logging
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import cache
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import NoScriptError, ReadOnlyError, RedisError, ResponseError

from cairn_store.address import pool_for

log = logging.getLogger(__name__)

URL_VARIABLE = "CAIRN_REDIS_URL"
PREFIX = "cairn:v1:"
MAX_RECORD_BYTES = 2 * 2**20
"""Redis makes room for a command before it runs, and would evict any team's keys for a huge one."""
_TIMEOUT_S, _STEP_S = 1.0, 0.05
_REST_S = 1.0
# Enough that a full router falls behind in its event loop, where it looks, before calls queue here.
_MAX_CONNECTIONS = 256
_LARGE_BYTES, _LARGE_CALLS = 64 * 2**10, 4
_LOG_INTERVAL_S = 60

# One use of each thing that the store's scripts need, and that a Redis may lack or forbid.
_CHECK = f"""
local key = '{PREFIX}check'
redis.call('SET', key, cjson.encode(redis.call('TIME')), 'EX', 1)
redis.call('GETEX', key, 'EX', 1)
redis.call('MEMORY', 'USAGE', key)
return redis.call('INFO', 'memory') .. redis.call('INFO', 'cluster')
"""


class StoreUnavailable(Exception):
    """One call failed."""


class UnsuitableRedis(Exception):
    """This Redis answers, but cannot do what Cairn needs."""


class Connection:
    def __init__(self, url: str, password: str | None = None) -> None:
        # The one retry replaces a connection that a restart has closed, or that leads to the primary before a failover.
        retry = Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError, ReadOnlyError))
        no_timeouts: dict[str, Any] = dict.fromkeys(("socket_timeout", "socket_connect_timeout", "timeout"))
        # RESP3 and the client's name would take three more round trips on each new connection, out of its call's time.
        settings = no_timeouts | {"protocol": 2, "driver_info": None, "max_connections": _MAX_CONNECTIONS}
        pool = pool_for(url, password=password, decode_responses=True, retry=retry, **settings)
        self.redis = Redis.from_pool(pool)
        # Once calls wait in the pool itself, it lets only one go on in each round of the event loop.
        self._places = asyncio.Semaphore(pool.max_connections)
        self._script = cache(self.redis.register_script)
        self.large_reads: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_LARGE_CALLS))
        """A team makes few at a time, or it could take every connection and make others' calls time out."""
        self._large_writes = asyncio.Semaphore(_LARGE_CALLS)
        self._failed_at: float | None = None
        self._logged_at = -float(_LOG_INTERVAL_S)

    @property
    def is_up(self) -> bool:
        return self._failed_at is None

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """Wraps every call on `redis`. A command that Redis refuses fails alone, and other calls go on."""
        self._fail_fast()
        call_later, timeout = asyncio.get_running_loop().call_later, asyncio.timeout(None)
        timer: asyncio.TimerHandle

        def step(left: int) -> None:
            """Counted in steps, so that a pause of this process, as for a large request, is not blamed on Redis."""
            nonlocal timer
            if left:
                timer = call_later(_STEP_S, step, left - 1)
            else:
                timeout.reschedule(0)

        timer = call_later(_STEP_S, step, round(_TIMEOUT_S / _STEP_S) - 1)
        try:
            async with timeout, self._places:
                yield
        except ResponseError as error:
            self._failed_at = None
            self._log_refusal(error)
            raise StoreUnavailable(str(error)) from error
        except (RedisError, TimeoutError) as error:
            cause = str(error) or f"it has not answered for {_TIMEOUT_S:g} s"
            if self.is_up:
                log.warning("Redis is unavailable: %s", cause)
            self._failed_at = time.monotonic()
            raise StoreUnavailable(cause) from error
        finally:
            timer.cancel()
        self._failed_at = None

    async def run(self, script: str, *arguments: str | bytes | float, keys: Sequence[str] = ()) -> Any:
        """A Lua script's result."""
        size = sum(len(one) for one in arguments if isinstance(one, str | bytes))
        async with self._large_writes if size > _LARGE_BYTES else nullcontext(), self.attempt():
            if size > MAX_RECORD_BYTES:
                raise ResponseError(f"a record of over {MAX_RECORD_BYTES // 2**20} MiB is not stored")
            try:
                return await self.redis.evalsha(self._script(script).sha, len(keys), *keys, *arguments)
            except NoScriptError:  # This loads it too. redis-py's own way takes a round trip more.
                return await self.redis.eval(script, len(keys), *keys, *arguments)

    async def read(self, script: str, *arguments: str | bytes, keys: Sequence[str] = ()) -> Any:
        """For a record that is seldom large. Over `ARGV[1]` bytes, the script returns only its team's name."""
        if not isinstance(found := await self.run(script, _LARGE_BYTES, *arguments, keys=keys), str):
            return found
        async with self.large_reads[found]:
            return await self.run(script, sys.maxsize, *arguments, keys=keys)

    async def check(self) -> None:
        """Raises `UnsuitableRedis`, or `StoreUnavailable` if Redis does not answer."""
        try:
            info: str = await self.run(_CHECK)
        except StoreUnavailable as error:
            if not isinstance(error.__cause__, ResponseError):
                raise
            needs = "a writable Redis 6.2 or later, not a cluster, that allows Lua scripts, INFO and MEMORY USAGE"
            raise UnsuitableRedis(f"Cairn needs {needs}. This one says: {error}") from error
        lines = info.split()
        if "cluster_enabled:1" in lines:
            raise UnsuitableRedis("Cairn needs a single Redis, and this one is part of a Redis Cluster.")
        if "maxmemory_policy:allkeys" in info and "maxmemory:0" not in lines:
            raise UnsuitableRedis(
                "This Redis may evict the catalog and quotas. Set its maxmemory-policy to volatile-lru."
            )

    async def close(self) -> None:
        await self.redis.aclose()

    def _fail_fast(self) -> None:
        """After a failure calls fail at once, all but a trial now and then, so that few requests wait."""
        if self._failed_at is not None:
            if time.monotonic() < self._failed_at + _REST_S:
                raise StoreUnavailable("Redis failed a moment ago")
            self._failed_at = time.monotonic()

    def _log_refusal(self, error: ResponseError) -> None:
        if time.monotonic() > self._logged_at + _LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            log.warning("Redis refuses a command: %s", error)
