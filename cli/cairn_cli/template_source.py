"""Finding the text of a chat template: in a Jinja file, a GGUF file, a model's folder or its repository."""

from pathlib import Path

import gguf
import msgspec

from cairn_worker.weights.sources import Files, SourceError, folder_files, hub_files, model_ggufs

# In the order in which Hugging Face's libraries prefer them.
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


class _Named(msgspec.Struct):
    name: str
    template: str


class _Config(msgspec.Struct):
    chat_template: str | list[_Named] | None = None


def read_template(source: str) -> str:
    if source.startswith("hf://"):
        template = _from_model(hub_files(source.removeprefix("hf://")))
    else:
        path = Path(source.removeprefix("file://"))
        template = _from_model(folder_files(path)) if path.is_dir() else _from_file(path)
    if not template:
        raise SourceError("it holds no chat template")
    return template


def _from_model(files: Files) -> str | None:
    for name in _TEMPLATE_FILES:
        if name in files.names and (template := _from_file(files.fetch(name))):
            return template
    # The quantisations of a model share its template, and the first shard has the metadata.
    ggufs = model_ggufs(files.names)
    return files.gguf_template or (_from_file(files.fetch(ggufs[0])) if ggufs else None)


def _from_file(path: Path) -> str | None:
    try:
        if path.suffix.lower() == ".gguf":
            field = gguf.GGUFReader(path).get_field(gguf.Keys.Tokenizer.CHAT_TEMPLATE)
            return str(field.contents()) if field else None
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() != ".json":
            return text
        template = msgspec.json.decode(text, type=_Config).chat_template
    except UnicodeDecodeError as error:
        raise SourceError(f"{path.name} is not UTF-8 text") from error
    except (ValueError, IndexError) as error:
        raise SourceError(f"{path.name} is damaged: {error}") from error
    if isinstance(template, list):
        named = {one.name: one.template for one in template}
        return named.get("tool_use") or named.get("default")
    return template
