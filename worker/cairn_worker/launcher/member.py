"""A member pod: it runs its part of the worker for as long as its link to the head holds."""

import asyncio
import logging
from http import HTTPStatus

import aiohttp

from cairn_engines import wire
from cairn_worker.launcher import ray_node
from cairn_worker.launcher.children import ended
from cairn_worker.launcher.pod import HEARTBEAT_S, LINK_PATH, Link, Pod
from cairn_worker.launcher.settings import Settings, authority

log = logging.getLogger(__name__)

_RETRY_S = 1
_REFUSALS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "it refuses this pod's token",
    HTTPStatus.MISDIRECTED_REQUEST: "its name leads to another worker's head",
    HTTPStatus.SERVICE_UNAVAILABLE: "it is stopping",
}


class Member(Pod):
    def __init__(self, settings: Settings, token: str) -> None:
        super().__init__(settings, token)
        self._head = settings.host(settings.head_ordinal)
        self._unready_reason: str | None = f"waiting for the head, {self._head}"

    async def work(self) -> None:
        link = self.links[self._head] = await self._connect()
        self._unready_reason = f"joining {'Ray' if self.settings.ray else 'the engine'} on {self._head}"
        started = False
        async for frame in link:
            match frame.json() if frame.type is aiohttp.WSMsgType.TEXT else None:
                case {"ray": address} if not started:
                    started = True
                    self.spawn(self.run_ray(ray_node.member_command(self.settings.address, address)))
                case {"head": address} if not started:
                    started, self._unready_reason = True, None
                    self.spawn(self._run_engine(address))
                case {"alive": alive} if self.settings.address in alive:
                    self._unready_reason = None
                case {"ending": {"cause": cause, "failed": failed}}:
                    self.end(cause, failed=failed)
        self.end(f"lost contact with the head, {self._head}")

    async def drain(self, cause: str) -> None:
        if self.links:
            await self.broadcast(drain=cause)
        else:
            self.end(cause, failed=False)

    async def unready_reason(self) -> str | None:
        return self._unready_reason

    async def _run_engine(self, head_address: str) -> None:
        engine = self.children.start(self.settings.own_engine(head_address), {})
        self.end(f"the engine on {self.name} {await ended(engine)}")

    async def _connect(self) -> Link:
        url = f"http://{authority(self._head, self.settings.port)}{LINK_PATH}"
        names, headers = {"head": self._head, "member": self.name}, wire.bearer(self.token)
        while True:
            try:
                return await self.session.ws_connect(url, params=names, headers=headers, heartbeat=HEARTBEAT_S)
            except aiohttp.WSServerHandshakeError as error:
                why = _REFUSALS.get(error.status, f"it answers {error.status}")
            except aiohttp.ClientConnectorDNSError:
                why = "its name does not resolve"
            except (aiohttp.ClientError, TimeoutError):
                why = "it does not answer"
            if (unready_reason := f"waiting for the head, {self._head}: {why}") != self._unready_reason:
                log.info("%s", unready_reason)
                self._unready_reason = unready_reason
            await asyncio.sleep(_RETRY_S)
