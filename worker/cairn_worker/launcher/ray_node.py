"""How Ray is started on a pod."""

import sys
from pathlib import Path

HEAD_PORT = 6379

_START = (sys.executable, "-m", "ray.scripts.scripts", "start", "--block")
# The kernel picks these ports, so that they cannot collide with the engine's.
_ANY_PORTS = ("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0")
_NO_EXTRAS = ("--include-dashboard=false", "--disable-usage-stats", "--no-monitor")


def head_command(address: str) -> list[str]:
    return [*_START, *_ANY_PORTS, f"--node-ip-address={address}", "--head", f"--port={HEAD_PORT}", *_NO_EXTRAS]


def member_command(address: str, head: str) -> list[str]:
    return [*_START, *_ANY_PORTS, f"--node-ip-address={address}", f"--address={head}"]


def environment(token: str) -> dict[str, str]:
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "RAY_USAGE_STATS_ENABLED": "0",
        # Otherwise Ray reports to its makers that reports are off.
        "RAY_USAGE_STATS_REPORT_URL": "",
    }


def prevent_cloud_probe() -> None:
    """Without this file, a head asks the metadata services of three clouds where it is, even with usage stats off."""
    (Path.home() / "ray_bootstrap_config.yaml").touch()
