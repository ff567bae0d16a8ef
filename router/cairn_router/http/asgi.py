"""Serving an ASGI application. A route that takes a body reads it from the scope's `exchange`."""

from starlette.types import ASGIApp, Message

from cairn_router.http.connection import Handler
from cairn_router.http.exchange import Exchange


def handler_for(app: ASGIApp) -> Handler:
    async def handle(exchange: Exchange) -> None:
        async def receive() -> Message:
            return {"type": "http.request", "body": await exchange.read_body()}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in message["headers"]}
                exchange.start(message["status"], headers)
            else:
                exchange.write(message["body"], last=not message.get("more_body"))

        scope = {
            "type": "http",
            "method": exchange.method,
            "path": exchange.path,
            "query_string": exchange.query,
            "headers": [(name.encode("latin-1"), value.encode("latin-1")) for name, value in exchange.headers.items()],
            "exchange": exchange,
        }
        await app(scope, receive, send)

    return handle
