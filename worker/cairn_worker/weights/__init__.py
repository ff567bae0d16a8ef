"""Finding, downloading and converting a model's weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Weights:
    """Where one process finds them."""

    source: str
    """An hf:// or file:// URL."""
    revision: str | None = None
    file: str | None = None

    @property
    def place(self) -> str:
        """The repository, or the path."""
        return self.source.partition("://")[2]

    @property
    def flags(self) -> list[str]:
        given = {"--source": self.source, "--source-revision": self.revision, "--source-file": self.file}
        return [f"{flag}={value}" for flag, value in given.items() if value]
