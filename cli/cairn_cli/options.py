"""Kinds of value that several commands take."""

from urllib.parse import urlsplit

import click


class ServerUrl(click.ParamType[str]):
    """A server's base URL. People paste it with a final slash, or with the /v1 that SDKs want."""

    name = "url"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            parts = urlsplit(value)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.query or parts.fragment or parts.username:
            self.fail(f"{value!r} is not a URL like http://127.0.0.1:8080", param, ctx)
        return value.rstrip("/").removesuffix("/v1")
