"""The launcher's command line."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

from cairn_engines.runtime import HEAD_HOST, NODE_RANK


@dataclass(frozen=True)
class Settings:
    nodes: int
    ordinal: int
    peers: str
    address: str
    port: int
    engine_port: int
    engine: Sequence[str]
    engine_path: str = "/health"
    ray: bool = True
    before_stop: str = ""

    @property
    def head_ordinal(self) -> int:
        return self.ordinal - self.ordinal % self.nodes

    def host(self, ordinal: int) -> str:
        return self.peers.replace("{}", str(ordinal))

    def own_engine(self, head_address: str) -> list[str]:
        """This pod's command, where every pod runs the engine."""
        rank, head = str(self.ordinal % self.nodes), _in_url(head_address)
        return [word.replace(NODE_RANK, rank).replace(HEAD_HOST, head) for word in self.engine]


def parse_settings(arguments: Sequence[str]) -> Settings:
    parser = argparse.ArgumentParser(prog="python -m cairn_worker.launcher")
    parser.add_argument("--nodes", type=int, required=True, help="pods in one worker")
    parser.add_argument("--ordinal", type=int, required=True, help="this pod's; a multiple of --nodes is a head")
    parser.add_argument("--peers", required=True, help="a pod's host name, with {} for its ordinal")
    parser.add_argument("--address", required=True, help="this pod's IP address")
    parser.add_argument("--port", type=int, required=True, help="for /health, and for the members")
    parser.add_argument("--engine-port", type=int, required=True, help="where the head's engine listens")
    parser.add_argument("--engine-path", default="/health", help="what it answers once it is ready")
    parser.add_argument("--no-ray", dest="ray", action="store_false", help="run the engine in every pod")
    parser.add_argument("--before-stop", default="", help="Python that the head runs before it stops the engine")
    parser.add_argument("engine", nargs="+", help="the engine's command, after --")
    settings = Settings(**vars(parser.parse_args(arguments)))
    if settings.nodes < 1 or settings.ordinal < 0 or "{}" not in settings.peers:
        parser.error("--nodes must be 1 or more, --ordinal 0 or more, and --peers must contain {}")
    return settings


def authority(host: str, port: int) -> str:
    return f"{_in_url(host)}:{port}"


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
