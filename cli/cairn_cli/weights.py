"""From `spec.model` to a GGUF file on this machine."""

import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import click
import platformdirs
from filelock import FileLock

from cairn_cli import convert
from cairn_cli.sources import Files, SourceError, folder_files, hub_files, model_ggufs
from cairn_crds.model_deployment import Model

log = logging.getLogger(__name__)

_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")


def find_weights(model: Model) -> Path:
    try:
        scheme, _, place = model.source.partition("://")
        if scheme == "hf":
            log.info("Fetching %s", model.source)
            path = _choose(hub_files(place, model.revision), model)
        else:
            path = _from_disk(Path(place), model)
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise SourceError(f"{path.name} is not a GGUF file")
    except (SourceError, OSError) as error:
        raise click.ClickException(f"Cannot load the model {model.source}: {error}") from error
    return path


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
    return shards[matches[0]] if matches else []


def _from_disk(path: Path, model: Model) -> Path:
    if not path.exists():
        raise SourceError(f"{path} does not exist")
    if path.is_dir():
        return _choose(folder_files(path), model)
    if model.file:
        raise SourceError("spec.model.file picks a file in a folder, but the source is a file")
    return path


def _choose(files: Files, model: Model) -> Path:
    if shards := [files.fetch(name) for name in pick_gguf(files.names, model.file)]:
        return shards[0]
    if not set(convert.INPUTS) <= set(files.names):
        raise SourceError(f"it holds no GGUF file. {convert.ADVICE}")
    convert.check_supported(files.fetch("config.json"), files.fetch("tokenizer.json"))
    return _converted([files.fetch(name) for name in convert.INPUTS])


def _converted(inputs: Sequence[Path]) -> Path:
    identity = repr([(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in inputs])
    cache = platformdirs.user_cache_path("cairn", ensure_exists=True)
    target = cache / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.gguf"
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            log.info("Writing it as GGUF, to %s", target)
            convert.write_gguf(inputs[0].parent, target.with_suffix(".partial"))
            target.with_suffix(".partial").rename(target)
    return target
