"""From `spec.model` to a GGUF file on this machine."""

import hashlib
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import click
import httpx2
import huggingface_hub
import platformdirs
from filelock import FileLock
from huggingface_hub import errors as hub_errors

from cairn_cli import convert
from cairn_crds.model_deployment import Model

log = logging.getLogger(__name__)

_HUB_TIMEOUT_S = 30
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")

Fetch = Callable[[str], Path]


class WeightsError(Exception):
    pass


def find_weights(model: Model) -> Path:
    try:
        scheme, _, place = model.source.partition("://")
        path = _from_hub(place, model) if scheme == "hf" else _from_disk(Path(place), model)
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise WeightsError(f"{path.name} is not a GGUF file")
    except (WeightsError, convert.Unsupported, OSError) as error:
        raise click.ClickException(f"Cannot load the model {model.source}: {error}") from error
    return path


def pick_gguf(files: Sequence[str], wanted: str | None) -> list[str]:
    """The files of one model, its first shard first. Empty if there is no GGUF at all."""
    shards: dict[str, list[str]] = {}
    for name in sorted(files):
        if name.lower().endswith(".gguf") and "mmproj" not in name.lower():
            shards.setdefault(_SHARD.sub("", name), []).append(name)
    matches = list(shards)
    if wanted:
        exact = [m for m in shards if any(wanted in (name, PurePosixPath(name).name) for name in (m, *shards[m]))]
        quantisation = re.compile(rf"(^|[-._/]){re.escape(wanted)}\.gguf$", re.IGNORECASE)
        matches = exact or [name for name in shards if quantisation.search(name)]
        if not matches:
            raise WeightsError(f"spec.model.file is {wanted!r}, but its GGUF files are: {', '.join(shards) or 'none'}")
    if len(matches) > 1:
        raise WeightsError(f"set spec.model.file to the name or quantisation of one of these: {', '.join(matches)}")
    return shards[matches[0]] if matches else []


def _from_disk(path: Path, model: Model) -> Path:
    if not path.exists():
        raise WeightsError(f"{path} does not exist")
    if path.is_dir():
        return _choose([str(file.relative_to(path)) for file in path.rglob("*")], path.joinpath, model)
    if model.file:
        raise WeightsError("spec.model.file picks a file in a folder, but the source is a file")
    return path


def _from_hub(repository: str, model: Model) -> Path:
    # Our message names the cause; the library's retries and warnings would bury it.
    huggingface_hub.logging.set_verbosity_error()

    def download(name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=model.revision))

    try:
        log.info("Fetching %s", model.source)
        listed = huggingface_hub.model_info(repository, revision=model.revision, timeout=_HUB_TIMEOUT_S).siblings
        return _choose([file.rfilename for file in listed or ()], download, model)
    except hub_errors.RevisionNotFoundError as error:
        raise WeightsError(f"it has no revision {model.revision!r}") from error
    except hub_errors.HFValidationError as error:
        raise WeightsError(str(error)) from error
    except hub_errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status < 500:
            raise WeightsError(f"it does not exist, or needs a token in HF_TOKEN (HTTP {status})") from error
        return _from_hub_cache(repository, model, error)
    except (hub_errors.OfflineModeIsEnabled, httpx2.TransportError) as error:
        return _from_hub_cache(repository, model, error)


def _from_hub_cache(repository: str, model: Model, unreachable: Exception) -> Path:
    """What was downloaded once serves with no network."""
    try:
        folder = huggingface_hub.snapshot_download(repository, revision=model.revision, local_files_only=True)
    except hub_errors.LocalEntryNotFoundError:
        raise WeightsError(f"Hugging Face cannot be reached: {unreachable}") from unreachable
    return _from_disk(Path(folder), model)


def _choose(files: Sequence[str], fetch: Fetch, model: Model) -> Path:
    if shards := [fetch(name) for name in pick_gguf(files, model.file)]:
        return shards[0]
    if not set(convert.INPUTS) <= set(files):
        raise WeightsError(f"it holds no GGUF file. {convert.ADVICE}")
    convert.check_supported(fetch("config.json"), fetch("tokenizer.json"))
    return _converted([fetch(name) for name in convert.INPUTS])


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
