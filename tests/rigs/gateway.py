"""A proxy that passes every route and header on, for planting a fault between two real parts."""

import json
from http.server import BaseHTTPRequestHandler

import requests

from tests.rigs.facade import serving

_HOP_BY_HOP = ("connection", "content-length", "host", "transfer-encoding")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        def forward(body):
            url, headers = self.server.upstream + self.path, _end_to_end(self.headers)
            return requests.request(self.command, url, json=body, headers=headers)

        given = self.rfile.read(int(self.headers.get("content-length", 0)))
        response = self.server.meddle(self.path, json.loads(given), forward) if given else forward(None)
        self.send_response_only(response.status_code)
        for name, value in (_end_to_end(response.headers) | {"content-length": len(response.content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.content)

    do_GET = do_POST


def gateway(upstream, meddle):
    """`meddle(path, body, forward)` gives the response, and `forward(body)` the real one."""
    return serving(Handler, upstream=upstream, meddle=meddle)


def _end_to_end(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _HOP_BY_HOP}
