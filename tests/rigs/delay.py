"""A TCP proxy on loopback that holds back what its server sends."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


def _pump(source, sink, delay_s):
    with suppress(OSError):
        while data := source.recv(65536):
            time.sleep(delay_s())
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            threading.Thread(target=_pump, args=(self.request, upstream, lambda: 0), daemon=True).start()
            _pump(upstream, self.request, lambda: self.server.delay_s)


@contextmanager
def delaying(upstream_port):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(upstream_port=upstream_port, port=server.server_address[1], delay_s=0, daemon_threads=True)
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server
        finally:
            server.shutdown()
