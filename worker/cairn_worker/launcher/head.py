"""The head: it admits the members, and runs the engine once all have joined it, and Ray if that is used."""

import asyncio
import hmac
import logging
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress

import aiohttp
from aiohttp import web

from cairn_engines import wire
from cairn_worker.launcher import ray_node
from cairn_worker.launcher.children import Process, ended
from cairn_worker.launcher.pod import HEARTBEAT_S, LINK_PATH, Pod
from cairn_worker.launcher.settings import Settings, authority

log = logging.getLogger(__name__)

_RAY_SILENCE_S = 30
_STOP_S = 5
_POLL_S = 0.1


class Head(Pod):
    def __init__(self, settings: Settings, token: str) -> None:
        super().__init__(settings, token)
        self.application.router.add_get(LINK_PATH, self._admit)
        self._ray_address = authority(settings.address, ray_node.HEAD_PORT)
        self._alive: set[str] = set()
        self._engine: Process | None = None
        self._drain_cause: str | None = None

    async def work(self) -> None:
        await (self._lead_ray() if self.settings.ray else self._lead_engines())

    async def _lead_engines(self) -> None:
        while len(self._alive) < self.settings.nodes:
            await asyncio.sleep(_POLL_S)
            self._alive = {self.name, *self.links}
        self._start_engine(self.settings.own_engine(self.settings.address), {})
        await self.broadcast(head=self.settings.address)

    async def _lead_ray(self) -> None:
        ray_node.prevent_cloud_probe()
        self.spawn(self.run_ray(ray_node.head_command(self.settings.address)))
        async for alive in self._live_nodes():
            if lost := self._alive - alive:
                return self.end(f"Ray lost its node at {', '.join(sorted(lost))}")
            self._alive = alive
            if len(alive) >= self.settings.nodes and not self._engine:
                environment = ray_node.environment(self.token) | {"RAY_ADDRESS": self._ray_address}
                self._start_engine(self.settings.engine, environment)
            await self.broadcast(ray=self._ray_address, alive=sorted(alive))
        return self.end(f"Ray on {self.name} stopped answering")

    async def drain(self, cause: str) -> None:
        if not self._engine:
            self.end(cause, failed=False)
        elif not self._drain_cause:
            log.info("%s, so the engine is finishing its requests", cause)
            self._drain_cause = cause
            self.spawn(self._stop_when_idle(self._engine))

    async def _stop_when_idle(self, engine: Process) -> None:
        if self.settings.before_stop:
            await ended(self.children.start([sys.executable, "-c", self.settings.before_stop], {}))
        engine.terminate()

    async def unready_reason(self) -> str | None:
        if not self._engine:
            return f"waiting for the worker's pods: {len(self._alive)} of {self.settings.nodes} have joined"
        url = f"http://{authority(self.settings.address, self.settings.engine_port)}{self.settings.engine_path}"
        try:
            async with self.session.get(url) as response:
                return None if response.status == 200 else f"the engine's {response.url.path} answers {response.status}"
        except (aiohttp.ClientError, TimeoutError):
            return "the engine is running, but does not answer"

    async def stop(self) -> None:
        """The engine is asked first, because what a killed one leaves in /dev/shm outlasts the container."""
        if self._engine:
            self._engine.terminate()
            with suppress(TimeoutError):
                async with asyncio.timeout(_STOP_S):
                    await ended(self._engine)
        await super().stop()

    def _start_engine(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        log.info("all %d pods have joined, so the engine starts", self.settings.nodes)
        self._engine = self.children.start(command, environment)
        self.spawn(self._watch(self._engine))

    async def _watch(self, engine: Process) -> None:
        how = await ended(engine)
        if self._drain_cause:
            self.end(f"{self._drain_cause}, and the engine {how}", failed=False)
        else:
            self.end(f"the engine {how}")

    async def _live_nodes(self) -> AsyncIterator[set[str]]:
        """Yields the addresses of Ray's live nodes, from when it has started until it stops answering."""
        ours, theirs = os.pipe()
        command = [sys.executable, "-m", "cairn_worker.launcher.node_watcher", self.settings.address, str(theirs)]
        self.children.start(command, ray_node.environment(self.token), inherits=[theirs])
        os.close(theirs)
        lines = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(lines)
        await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, os.fdopen(ours, "rb"))
        line = await lines.readline()
        with suppress(TimeoutError):
            while line:
                yield set(line.decode().split())
                async with asyncio.timeout(_RAY_SILENCE_S):
                    line = await lines.readline()

    async def _admit(self, request: web.Request) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, wire.bearer(self.token)["Authorization"].encode()):
            raise web.HTTPUnauthorized
        # A stale DNS record can lead here from another worker, which has the same token.
        if request.query.get("head") != self.name:
            raise web.HTTPMisdirectedRequest
        if self.ending.done():
            raise web.HTTPServiceUnavailable
        member, link = request.query.get("member", ""), web.WebSocketResponse(heartbeat=HEARTBEAT_S)
        await link.prepare(request)
        self.links[member] = link
        async for frame in link:
            match frame.json() if frame.type is aiohttp.WSMsgType.TEXT else None:
                case {"drain": cause}:
                    await self.drain(cause)
                case {"ending": {"cause": cause, "failed": failed}}:
                    self.end(cause, failed=failed)
        self.end(f"lost contact with {member}")
        return link
