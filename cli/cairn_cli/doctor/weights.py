"""Reading a model's config.json and the size of its weights, with no download of the weights."""

from pathlib import Path

import httpx2
import huggingface_hub
import msgspec

from cairn_cli.doctor.fit import ModelFiles
from cairn_cli.doctor.report import CannotTell
from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.registry import runtime_of
from cairn_prompt import Json
from cairn_worker.weights.gguf_file import pick_gguf
from cairn_worker.weights.sources import Files, SourceError, folder_files, hub_files

_HUB_TIMEOUT_S = 30
# A repository may hold its weights in several forms, and an engine loads one.
_FORMS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin")


def read_model(deployment: ModelDeployment, token: str | None) -> ModelFiles:
    model = deployment.spec.model
    place, wanted = model.location.place, model.file
    try:
        if model.location.scheme == "hf":
            files = hub_files(place, model.revision, token)
        elif (path := Path(place)).is_file():  # Its shards are beside it. A config.json there may be another model's.
            if path.suffix.lower() != ".gguf":
                return ModelFiles(path.stat().st_size, {})
            files, wanted = (
                Files([file.name for file in path.parent.glob(f"*{path.suffix}")], path.parent.joinpath),
                path.name,
            )
        elif path.is_dir():
            files = folder_files(path)
        else:
            raise SourceError("it does not exist")
        ggufs = pick_gguf(files.names, wanted) if runtime_of(deployment.spec).loads_gguf else []
        names = ggufs or _tensor_files(files)
        if files.commit and not files.offline_folder:
            return ModelFiles(_size_on_hub(place, files.commit, token, names), _config(files))
        return ModelFiles(sum(files.fetch(name).stat().st_size for name in names), _config(files))
    except (SourceError, OSError, httpx2.HTTPError) as error:
        raise CannotTell(f"Cannot read {model.source}: {error}") from error


def _tensor_files(files: Files) -> list[str]:
    for form in _FORMS:
        if names := [name for name in files.names if "/" not in name and Path(name).match(form)]:
            return names
    raise SourceError("it holds no weights that the engine loads")


def _size_on_hub(repository: str, commit: str, token: str | None, names: list[str]) -> int:
    info = huggingface_hub.model_info(
        repository, revision=commit, token=token, files_metadata=True, timeout=_HUB_TIMEOUT_S
    )
    listed = {file.rfilename: file.size for file in info.siblings or ()}

    def size_of(name: str) -> int:
        url = huggingface_hub.hf_hub_url(repository, name, revision=commit)
        # A mirror's listing may have no sizes.
        if size := listed.get(name) or huggingface_hub.get_hf_file_metadata(url, token=token).size:
            return size
        raise SourceError(f"the hub gives no size for {name}")

    return sum(map(size_of, names))


def _config(files: Files) -> Json:
    if "config.json" not in files.names:
        return {}
    try:
        config = msgspec.json.decode(files.fetch("config.json").read_bytes(), type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SourceError(f"config.json is damaged: {error}") from error
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config
