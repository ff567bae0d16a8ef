"""The operator's port: its health, its metrics, and the catalog for routers that cannot read Redis."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from cairn_operator.catalog_publisher import CatalogPublisher
from cairn_operator.secret_values import InstallationKeys
from cairn_store.catalog import OPERATOR_PATH


@asynccontextmanager
async def http_port(
    host: str | None, port: int, keys: InstallationKeys, publisher: CatalogPublisher
) -> AsyncIterator[None]:
    async def healthz(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def metrics(request: web.Request) -> web.Response:
        # The metrics name every team and every model.
        if not keys.may_read_metrics(request.headers.get("Authorization", "")):
            advice = "/metrics needs the metrics key or the admin key: send `Authorization: Bearer KEY`."
            raise web.HTTPUnauthorized(text=advice, headers={"WWW-Authenticate": "Bearer"})
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def catalog(request: web.Request) -> web.Response:
        if not keys.may_read_catalog(request.headers.get("Authorization", "")):
            raise web.HTTPUnauthorized(text="This route is for the routers.", headers={"WWW-Authenticate": "Bearer"})
        if (current := publisher.catalog) is None:
            raise web.HTTPServiceUnavailable(text="This operator does not lead, or has no whole catalog.")
        return web.Response(body=msgspec.json.encode(current), content_type="application/json")

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/metrics", metrics), web.get(OPERATOR_PATH, catalog)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()
