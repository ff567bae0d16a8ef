"""Between a real client and Cairn: it makes the model call a tool after a user's words, and answer after a result."""

import json
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

import requests

from tests.rigs.clients.model import steering
from tests.rigs.facade import serving


@dataclass
class Exchange:
    body: dict
    id: str


def history(body):
    return body.get("messages") or body["input"]


def ends_with_result(body):
    last = next(one for one in reversed(history(body)) if one.get("role") not in ("system", "developer"))
    blocks = last["content"] if isinstance(last.get("content"), list) else []
    kinds = {last.get("role"), last.get("type"), *(block["type"] for block in blocks)}
    return bool(kinds & {"tool", "function_call_output", "tool_result"})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        calls = body.get("tools") and not ends_with_result(body)
        steered = self.server.tamper(body | steering(self.server.branch if calls else "answer"))
        headers = {name: value for name, value in self.headers.items() if name.lower() != "content-length"}
        with requests.post(self.server.upstream + self.path, json=steered, headers=headers, stream=True) as response:
            self.server.exchanges.append(Exchange(body, response.headers["x-request-id"]))
            self.send_response(response.status_code)
            self.send_header("content-type", response.headers["content-type"])
            self.end_headers()
            for piece in response.iter_content(None):
                self.wfile.write(piece)

    def log_message(self, *_):
        pass


def steering_proxy(upstream, branch):
    return serving(_Handler, upstream=upstream, branch=branch, exchanges=[], tamper=lambda body: body)
