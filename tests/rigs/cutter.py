"""Proxies that end a server's stream after a chosen event, as its death would, on any engine and at any speed."""

import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

_EVENT = b"data: "


@dataclass
class Cutter:
    """Only streams whose request has `marker` count, which leaves the router's own alone."""

    marker: bytes
    urls: list[str] = field(default_factory=list)
    cuts: list[int] = field(default_factory=list)
    """For each of the next streams, how many of its events get through."""
    on_cut: object = None
    """Takes the server's URL."""
    closes: bool = True
    """Otherwise `on_cut` must end the stream, and what the server still sends gets through."""
    events: int = 0
    """Of the last stream."""

    def _accept(self, listener, url):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=(listener.accept()[0], url), daemon=True).start()

    def _join(self, near, url):
        asked = bytearray()
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", urlsplit(url).port)) as far:
            threading.Thread(target=_ask, args=(near, far, asked), daemon=True).start()
            try:
                self._answer(far, near, asked, url)
            finally:
                _shut(near, far)

    def _answer(self, far, near, asked, url):
        left = None
        while data := far.recv(65536):
            if b"text/event-stream" in data and self.marker in asked:
                left, self.events = self.cuts.pop(0) if self.cuts else float("inf"), 0
            elif data.startswith(b"HTTP/1."):
                left = None
            asked.clear()
            if left is None:
                near.sendall(data)
                continue
            head, *events = data.split(_EVENT)
            passed = events[: min(left, len(events))]
            near.sendall(_EVENT.join([head, *passed]))
            left, self.events = left - len(passed), self.events + len(passed)
            if len(passed) < len(events):
                if self.on_cut:
                    self.on_cut(url)
                if self.closes:
                    return
                near.sendall(_EVENT.join([b"", *events[len(passed) :]]))
                left = None


def _ask(near, far, asked):
    with suppress(OSError):
        while data := near.recv(65536):
            asked += data
            far.sendall(data)
    _shut(far)


def _shut(*sockets):
    for one in sockets:
        with suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)


@contextmanager
def cutter(urls, marker):
    """A proxy for each URL. One server may be given twice, and is then two workers to a router."""
    running = Cutter(marker)
    with ExitStack() as stack:
        for url in urls:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            stack.callback(_shut, listener)
            running.urls.append(f"http://127.0.0.1:{listener.getsockname()[1]}")
            threading.Thread(target=running._accept, args=(listener, url), daemon=True).start()
        yield running
