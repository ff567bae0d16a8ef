"""The Job that fills `model.cache`. It prints the commit that the folder holds."""

import argparse
import sys
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock

from cairn_worker.weights import Weights
from cairn_worker.weights.gguf_file import fetch_projector, needed_files
from cairn_worker.weights.sources import SourceError, hub_files

# Further copies of the weights, which vLLM does not read when there are safetensors.
_OTHER_FORMATS = ("*.gguf", "*.onnx", "*.h5", "*.msgpack", "original/*", "pytorch_model*")


def download(weights: Weights, folder: Path, *, gguf: bool) -> str:
    """The first attempt pins the commit, so a branch that moves cannot leave files of two commits."""
    pin, complete = folder / ".commit", folder / ".complete"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not complete.exists():
            pinned = pin.read_text() if pin.exists() else None
            files = hub_files(weights.place, pinned or weights.revision, folder)
            if files.commit is None:
                raise SourceError("Hugging Face cannot be reached")
            pin.write_text(files.commit)
            for name in needed_files(files, weights.file) if gguf else _for_vllm(files.names):
                files.fetch(name)
            if weights.projector:
                fetch_projector(files, weights.projector)
            complete.touch()
    return pin.read_text()


def _for_vllm(names: Sequence[str]) -> Sequence[str]:
    if not any(name.endswith(".safetensors") for name in names):
        return names
    return [name for name in names if not any(fnmatch(name, pattern) for pattern in _OTHER_FORMATS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Weights.add_flags(parser)
    parser.add_argument("--gguf", action="store_true", help="Fetch only what llama.cpp needs.")
    parser.add_argument("--folder", required=True, type=Path)
    parser.add_argument("--report", required=True, type=Path, help="Gets the commit, or the cause of a failure.")
    arguments = parser.parse_args()
    weights = Weights.parsed(vars(arguments))
    try:
        commit = download(weights, arguments.folder, gguf=arguments.gguf)
    except (SourceError, OSError) as error:
        arguments.report.write_text(cause := f"Cannot download {weights.source}: {error}")
        sys.exit(cause)
    arguments.report.write_text(commit)
    print(commit)


if __name__ == "__main__":
    main()
