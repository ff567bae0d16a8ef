from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TERMINATION_LOG = Path("/dev/termination-log")


class Refusal(RuntimeError):
    """One line, because a ModelDeployment's status quotes the last line of a worker that stopped."""

    def __init__(self, kernel: str, reason: str) -> None:
        super().__init__(kernel, reason)

    def __str__(self) -> str:
        kernel, reason = self.args
        return " ".join(f"The kernel {kernel} cannot be used: {reason.rstrip('.')}.".split())


@contextmanager
def telling_kubernetes() -> Iterator[None]:
    """Otherwise a pod's last words are its first process's, which says only that a worker failed."""
    try:
        yield
    except Refusal as refusal:
        if _TERMINATION_LOG.exists():
            _TERMINATION_LOG.write_text(str(refusal))
        raise
