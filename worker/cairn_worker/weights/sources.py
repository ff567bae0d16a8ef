"""A model's files, in a folder or in a Hugging Face repository."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import errors as hub_errors

_HUB_TIMEOUT_S = 30


class SourceError(Exception):
    pass


@dataclass(frozen=True)
class Files:
    names: Sequence[str]
    fetch: Callable[[str], Path]
    gguf_template: str | None = None
    """The chat template that the hub has read from the repository's GGUF files."""
    commit: str | None = None
    """Of a repository that could be reached."""


def model_ggufs(names: Sequence[str]) -> list[str]:
    """In order, so a first shard comes first. A vision projector is no model."""
    return sorted(name for name in names if name.lower().endswith(".gguf") and "mmproj" not in name.lower())


def folder_files(folder: Path) -> Files:
    return Files([str(file.relative_to(folder)) for file in folder.rglob("*")], folder.joinpath)


def hub_files(repository: str, revision: str | None = None, folder: Path | None = None) -> Files:
    """Files are fetched to the folder, or else to Hugging Face's own cache."""
    # Our message names the cause; the library's retries and warnings would bury it.
    huggingface_hub.logging.set_verbosity_error()
    try:
        info = huggingface_hub.model_info(repository, revision=revision, timeout=_HUB_TIMEOUT_S)
    except hub_errors.RevisionNotFoundError as error:
        raise SourceError(f"it has no revision {revision!r}") from error
    except hub_errors.HFValidationError as error:
        raise SourceError(str(error)) from error
    except hub_errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise SourceError(f"it does not exist, or needs a token in HF_TOKEN (HTTP {status})") from error
        return _cached_files(repository, revision, error)
    except (hub_errors.OfflineModeIsEnabled, httpx2.TransportError) as error:
        return _cached_files(repository, revision, error)
    names = [file.rfilename for file in info.siblings or ()]
    # A folder is pinned to one commit. The cache has to learn what the revision means, to serve with no network.
    fetch = partial(_download, repository, info.sha if folder else revision, folder)
    return Files(names, fetch, (info.gguf or {}).get("chat_template"), info.sha)


def _download(repository: str, revision: str | None, folder: Path | None, name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision, local_dir=folder))
    except hub_errors.GatedRepoError as error:
        raise SourceError("it is gated: accept its terms on Hugging Face, and put a token in HF_TOKEN") from error
    except httpx2.HTTPError as error:
        cause = str(error).partition("\n")[0]
        raise SourceError(f"the download of {name} failed: {cause}") from error


def _cached_files(repository: str, revision: str | None, unreachable: Exception) -> Files:
    """What was downloaded once serves with no network."""
    try:
        folder = huggingface_hub.snapshot_download(repository, revision=revision, local_files_only=True)
    except hub_errors.LocalEntryNotFoundError:
        cause = str(unreachable).partition("\n")[0]
        raise SourceError(f"Hugging Face cannot be reached: {cause}") from unreachable
    return folder_files(Path(folder))
