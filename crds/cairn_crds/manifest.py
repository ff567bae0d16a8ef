"""Reading a YAML file of resources, with errors that name the place and the cause."""

from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from cairn_crds.model_deployment import ModelDeployment


class ManifestError(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """PyYAML would silently keep the last of two equal keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_manifest(path: Path) -> list[ModelDeployment]:
    try:
        documents = [document for document in yaml.load_all(path.read_bytes(), _Loader) if document is not None]
        deployments = [_parse(document) for document in documents]
        _check_together(deployments)
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ManifestError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except yaml.reader.ReaderError as error:
        raise ManifestError(f"{path}: not UTF-8 text ({error.reason}, at position {error.position})") from error
    except ValueError as error:
        raise ManifestError(f"{path}: {error}") from error
    return deployments


def _parse(document: object) -> ModelDeployment:
    if not isinstance(document, dict):
        raise ValueError("each document must be a mapping with apiVersion, kind, metadata and spec")
    if document.get("kind", "ModelDeployment") != "ModelDeployment":
        raise ValueError(f"kind: {document['kind']!r} is not supported; the only kind is ModelDeployment")
    try:
        return ModelDeployment.model_validate(document)
    except ValidationError as error:
        raise ValueError("; ".join(map(_describe, error.errors()))) from error


def _describe(error: ErrorDetails) -> str:
    place = ".".join(map(str, error["loc"]))
    match error["type"]:
        case "missing":
            return f"{place} is required"
        case "value_error":
            problem = str(error["ctx"]["error"])
        case "model_type":
            problem = f"should be a mapping, not {error['input']!r}"
        case "string_type":
            problem = f"should be text, not {error['input']!r}; put it in quotes"
        case _:
            problem = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r}"
    return f"{place}: {problem}" if place else problem


def _check_together(deployments: list[ModelDeployment]) -> None:
    if not deployments:
        raise ValueError("holds no ModelDeployment")
    names = Counter(f"metadata.name {d.metadata.name!r}" for d in deployments)
    names.update(f"the served name {name!r}" for d in deployments for name in {d.served_name, *d.spec.model.aliases})
    for name, count in names.items():
        if count > 1:
            raise ValueError(f"{name} is used by {count} ModelDeployments; give each its own")
