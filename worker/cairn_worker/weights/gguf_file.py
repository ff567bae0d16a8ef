"""From a source to a GGUF file on this machine."""

import hashlib
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import platformdirs
from filelock import FileLock

from cairn_engines.weights import Weights
from cairn_worker.weights import convert
from cairn_worker.weights.sources import Files, SourceError, folder_files, hub_files, model_ggufs

log = logging.getLogger(__name__)

_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")


def find_gguf(weights: Weights, token: str | None = None) -> Path:
    try:
        if weights.source.startswith("hf://"):
            log.info("Fetching %s", weights.source)
            path = _choose(hub_files(weights.place, weights.revision, token), weights.file)
        else:
            path = _from_disk(Path(weights.place), weights.file)
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise SourceError(f"{path.name} is not a GGUF file")
    except (SourceError, OSError) as error:
        raise SourceError(f"Cannot load the model {weights.source}: {error}") from error
    return path


def find_projector(weights: Weights, token: str | None = None) -> Path | None:
    if weights.projector is None:
        return None
    place = Path(weights.place)
    try:
        if weights.source.startswith("hf://"):
            return fetch_projector(hub_files(weights.place, weights.revision, token), weights.projector)
        return ((place if place.is_dir() else place.parent) / weights.projector).resolve(strict=True)
    except (SourceError, OSError) as error:
        raise SourceError(f"Cannot load spec.model.projector: {error}") from error


def fetch_projector(files: Files, name: str) -> Path:
    if name not in files.names and not files.offline_folder:
        known = ", ".join(one for one in files.names if "mmproj" in one.lower()) or "none"
        raise SourceError(f"there is no {name}, and its projectors are: {known}")
    return files.fetch(name)


def pick_gguf(files: Sequence[str], wanted: str | None) -> list[str]:
    """The files of one model, its first shard first. Empty if there is no GGUF at all."""
    shards: dict[str, list[str]] = {}
    for name in model_ggufs(files):
        shards.setdefault(_SHARD.sub("", name), []).append(name)
    matches = list(shards)
    if wanted:
        exact = [m for m in shards if any(wanted in (name, PurePosixPath(name).name) for name in (m, *shards[m]))]
        quantisation = re.compile(rf"(^|[-._/]){re.escape(wanted)}\.gguf$", re.IGNORECASE)
        matches = exact or [name for name in shards if quantisation.search(name)]
        if not matches:
            raise SourceError(f"spec.model.file is {wanted!r}, but its GGUF files are: {', '.join(shards) or 'none'}")
    if len(matches) > 1:
        raise SourceError(f"set spec.model.file to the name or quantisation of one of these: {', '.join(matches)}")
    return _all_shards(shards[matches[0]][0]) if matches else []


def needed_files(files: Files, wanted: str | None) -> Sequence[str]:
    """The shards of a GGUF model, or else what one is written from."""
    if shards := pick_gguf(files.names, wanted):
        return shards
    if not set(convert.INPUTS) <= set(files.names):
        raise SourceError(f"it holds no GGUF file. {convert.ADVICE}")
    convert.check_supported(files.fetch("config.json"), files.fetch("tokenizer.json"))
    return convert.INPUTS


def _all_shards(name: str) -> list[str]:
    """A shard's name says how many there are, whichever of them are at hand."""
    if not (shard := _SHARD.search(name)):
        return [name]
    return [_SHARD.sub(f"-{number:05}-of-{shard[1]}", name) for number in range(1, int(shard[1]) + 1)]


def _from_disk(path: Path, wanted: str | None) -> Path:
    if not path.exists():
        raise SourceError(f"{path} does not exist")
    if path.is_dir():
        return _choose(folder_files(path), wanted)
    if wanted:
        raise SourceError("spec.model.file picks a file in a folder, but the source is a file")
    return path


def _choose(files: Files, wanted: str | None) -> Path:
    names = needed_files(files, wanted)
    paths = [files.fetch(name) for name in names]
    if missing := [path for path in paths if not path.is_file()]:
        raise SourceError(f"the shard {missing[0].name} is missing")
    return _converted(paths) if names == convert.INPUTS else paths[0]


def _converted(inputs: Sequence[Path]) -> Path:
    identity = repr([(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in inputs])
    cache = platformdirs.user_cache_path("cairn", ensure_exists=True)
    target = cache / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.gguf"
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            log.info("Writing it as GGUF, to %s", target)
            _write_whole(inputs[0].parent, target)
    return target


def _write_whole(folder: Path, target: Path) -> None:
    """The target appears only once all of it is on disk."""
    partial = target.with_suffix(".partial")
    try:
        partial.touch(mode=0o600)  # The source may be private.
        convert.write_gguf(folder, partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.rename(target)
    finally:
        partial.unlink(missing_ok=True)
