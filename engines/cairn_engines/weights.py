"""Where a worker finds a model's weights, and the flags that say so."""

import argparse
from dataclasses import astuple, dataclass
from typing import Any, Self

from cairn_crds.model import Model

_FLAGS = ("--source", "--source-revision", "--source-file", "--source-projector")


@dataclass(frozen=True)
class Weights:
    """Where one process finds them."""

    source: str
    """An hf://, s3:// or file:// URL."""
    revision: str | None = None
    file: str | None = None
    projector: str | None = None

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(model.source, model.revision, model.file, model.projector)

    @classmethod
    def parsed(cls, arguments: dict[str, Any]) -> Self:
        """Takes what `add_flags` declared out of the parsed arguments."""
        return cls(*(arguments.pop(flag[2:].replace("-", "_")) for flag in _FLAGS))

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        for flag in _FLAGS:
            parser.add_argument(flag, required=flag == "--source")

    @property
    def place(self) -> str:
        """The repository, or the path."""
        return self.source.partition("://")[2]

    @property
    def flags(self) -> list[str]:
        return [f"{flag}={value}" for flag, value in zip(_FLAGS, astuple(self), strict=True) if value]
