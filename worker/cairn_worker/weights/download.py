"""Downloads weights or an adapter to a folder, as in `model.cache`. It prints the commit that the folder holds."""

import argparse
import sys
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock

from cairn_engines.weights import Weights
from cairn_worker.weights.gguf_file import fetch_projector, needed_files
from cairn_worker.weights.s3 import s3_files
from cairn_worker.weights.sources import Files, SourceError, files_into, folder_files

# The names that a whole model's weights go by. Any other such file may be an adapter, or one layer.
_SAFETENSORS = {f"{stem}.safetensors{index}" for stem in ("model", "consolidated") for index in ("", ".index.json")}
_PYTORCH = {"pytorch_model.bin", "pytorch_model.bin.index.json"}
# Further copies of the weights, which vLLM does not read when it has one of those.
_OTHER_FORMATS = ("*.gguf", "*.onnx", "*.h5", "*.msgpack", "original/*")


def download(weights: Weights, folder: Path, *, gguf: bool = False, adapter: bool = False) -> str:
    """The first attempt pins the commit, so a branch that moves cannot leave files of two commits."""
    pin, complete = folder / ".commit", folder / ".complete"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not complete.exists():
            pinned = pin.read_text() if pin.exists() else None
            files = _files(weights, folder, pinned)
            pin.write_text(str(files.commit))
            choose = _for_adapter if adapter else _for_vllm
            for name in needed_files(files, weights.file) if gguf else choose(files.names):
                files.fetch(name)
            if weights.projector:
                fetch_projector(files, weights.projector)
            complete.touch()
    return pin.read_text()


def _files(weights: Weights, folder: Path, pinned: str | None) -> Files:
    if weights.source.startswith("hf://"):
        return files_into(folder, weights.place, pinned or weights.revision)
    files = s3_files(weights.place, folder)
    if pinned not in (None, files.commit):  # A bucket keeps no old commit, so the download starts again.
        for name in folder_files(folder).names:
            if not name.startswith("."):
                (folder / name).unlink()
    return files


def _for_adapter(names: Sequence[str]) -> Sequence[str]:
    """A trainer often uploads its checkpoints too."""
    if "adapter_config.json" not in names:
        raise SourceError("it has no adapter_config.json, so it is no LoRA adapter")
    return [name for name in names if name.startswith("adapter_") and "/" not in name]


def _for_vllm(names: Sequence[str]) -> Sequence[str]:
    at_top = [name for name in names if "/" not in name and name.endswith(".safetensors")]
    if at_top and _SAFETENSORS.intersection(names):
        unread = [name for name in names if name.startswith("pytorch_model")]
    elif _PYTORCH.intersection(names):
        unread = at_top  # vLLM would load these in place of the weights.
    else:
        return names
    return [name for name in names if name not in unread and not any(fnmatch(name, one) for one in _OTHER_FORMATS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Weights.add_flags(parser)
    parser.add_argument("--gguf", action="store_true", help="Fetch only what llama.cpp needs.")
    parser.add_argument("--adapter", action="store_true", help="Fetch only a LoRA adapter's files.")
    parser.add_argument("--folder", required=True, type=Path)
    parser.add_argument("--compile-folder", type=Path, help="Is made too, for the workers to write to.")
    parser.add_argument("--report", required=True, type=Path, help="Gets the commit, or the cause of a failure.")
    arguments = parser.parse_args()
    weights = Weights.parsed(vars(arguments))
    try:
        commit = download(weights, arguments.folder, gguf=arguments.gguf, adapter=arguments.adapter)
        if (folder := arguments.compile_folder) and not folder.exists():
            folder.mkdir()
            folder.chmod(0o1777)  # A worker with RDMA is root, but without root's right to write anywhere.
    except (SourceError, OSError) as error:
        arguments.report.write_text(cause := f"Cannot download {weights.source}: {error}")
        sys.exit(cause)
    arguments.report.write_text(commit)
    print(commit)


if __name__ == "__main__":
    main()
