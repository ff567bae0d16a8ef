"""A proxy that passes every route of a real server on, and lets a test act at the moment when a request goes by."""

import json
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import requests

from tests.rigs.facade import serving


class Cut(Exception):
    """From a hook: close the connection, with no answer."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.relay(None)

    def do_POST(self):
        self.relay(json.loads(self.rfile.read(int(self.headers["content-length"]))))

    def relay(self, body):
        tap, headers = self.server, {"authorization": self.headers.get("authorization", "")}
        hooked = bool(handle_in(body))
        if self.path.endswith("completions") and not is_routers_test(body):
            tap.bodies.append(body)
        with suppress(Cut, OSError):
            if self.path == "/v1/chat/completions":
                tap.before_chat(body)
            if hooked:
                tap.before_handle()
            url = tap.upstream + self.path
            with requests.request(self.command, url, json=body, headers=headers, stream=True) as response:
                if hooked:
                    tap.after_handle(response)
                self.send_response(response.status_code)
                self.send_header("content-type", response.headers.get("content-type", "text/plain"))
                self.end_headers()
                for piece in response.iter_content(None):
                    self.wfile.write(piece)

    def log_message(self, *_):
        pass


def is_routers_test(body):
    """Of what the server keeps. It comes as a router starts, and has nothing of any client's."""
    return isinstance(body.get("prompt"), list) and body["prompt"][:32] == [100] * 32


def handle_in(body):
    """The name of the handle that a request brings to be read."""
    reads = body and body.get("stream")
    return reads and body.get("kv_transfer_params", {}).get("remote_request_id")


def tap(server):
    hooks = {"before_chat": lambda _: None, "before_handle": lambda: None, "after_handle": lambda _: None}
    return serving(Handler, upstream=server.url, bodies=[], **hooks)
