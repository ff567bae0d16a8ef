"""A proxy that shows only the OpenAI routes of a real server, and can fail in ways that the server cannot."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import requests


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/v1/models":
            self.relay(requests.get(self.server.upstream + self.path))
        else:
            self.send_error(404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        self.server.headers.append(self.headers)
        if self.server.fault == "500":
            self.send_response(500)
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"message": f"Failed on {body['messages']}"}}).encode())
            return
        with requests.post(self.server.upstream + self.path, json=body, stream=True) as response:
            cuts = {"headers only": 0, "cut": 10, "cut Zebulon": 10 if "Zebulon" in str(body) else None}
            self.relay(response, cuts.get(self.server.fault))

    def relay(self, response, max_lines=None):
        self.send_response(response.status_code)
        self.send_header("content-type", response.headers["content-type"])
        self.end_headers()
        for line in islice(response.iter_lines(), max_lines):
            if self.server.fault == "abort":
                line = line.replace(b'"finish_reason":"length"', b'"finish_reason":"abort"')
            self.wfile.write(line + b"\r\n")

    def log_message(self, *_):
        pass


@contextmanager
def serving(handler, **attributes):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes, headers=[], url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def facade(upstream):
    return serving(Handler, upstream=upstream, fault=None, bodies=[])
