"""YAML files of resources. A bad one gets an error that names the place and the cause."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from cairn_crds.checks import CHECK_ERROR
from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.secret import Secret
from cairn_crds.team import Team

# What a ModelDeployment may need beside it in a cluster. They are for kubectl alone.
_PASSED_OVER = ("Namespace", "PersistentVolume", "PersistentVolumeClaim", "ConfigMap", "ServiceAccount")
_KINDS: dict[str, type[ModelDeployment | Team | Secret]] = {
    kind.__name__: kind for kind in (ModelDeployment, Team, Secret)
}


@dataclass(frozen=True)
class Manifest:
    deployments: list[ModelDeployment]
    teams: list[Team]
    secrets: dict[str, Secret]


class ManifestError(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """Reads what JSON can hold, as kubectl does. PyYAML would also silently keep the last of two equal keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            if not key.tag.endswith((":str", ":merge")):
                problem = f"the key {key.value} is not text; put it in quotes"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
# Built in one step, a collection that holds itself is an error.
_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_mapping)
_Loader.add_constructor("tag:yaml.org,2002:seq", _Loader.construct_sequence)  # type: ignore[type-var]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def dump_yaml(documents: Iterable[Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=200)


def load_manifest(path: Path) -> Manifest:
    try:
        documents = [document for document in yaml.load_all(path.read_bytes(), _Loader) if document is not None]
        resources = [_parse(document) for document in documents]
        deployments = [resource for resource in resources if isinstance(resource, ModelDeployment)]
        teams = [resource for resource in resources if isinstance(resource, Team)]
        _check_together(deployments, teams)
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ManifestError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except yaml.reader.ReaderError as error:
        raise ManifestError(f"{path}: not UTF-8 text ({error.reason}, at position {error.position})") from error
    except ValueError as error:
        raise ManifestError(f"{path}: {error}") from error
    return Manifest(deployments, teams, {one.metadata.name: one for one in resources if isinstance(one, Secret)})


def _parse(document: object) -> ModelDeployment | Team | Secret | None:
    if not isinstance(document, dict):
        raise ValueError("each document must be a mapping with apiVersion, kind, metadata and spec")
    kind = document.get("kind", "ModelDeployment")
    if kind in _PASSED_OVER:
        return None
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"kind: {kind!r} is not supported; write ModelDeployment, Team or Secret")
    try:
        return _KINDS[kind].model_validate(document)
    except ValidationError as error:
        raise ValueError(describe(error, show_values=kind != "Secret")) from error


def describe(error: ValidationError, *, show_values: bool = True) -> str:
    return "; ".join(_describe(one, f", not {one['input']!r}" if show_values else "") for one in error.errors())


def _describe(error: ErrorDetails, given: str) -> str:
    place = ".".join(map(str, error["loc"]))
    match error["type"]:
        case "missing":
            return f"{place} is required"
        case "value_error":
            problem = str(error["ctx"]["error"])
        case "model_type" | "dict_type":
            problem = f"should be a mapping{given}"
        case "list_type":
            problem = f"should be a list{given}; put it in [brackets]"
        case "too_long" | "string_too_long":
            problem = f"should be at most {error['ctx']['max_length']} long, not {len(error['input'])}"
        case "string_type":
            problem = f"should be text{given}; put it in quotes"
        case kind if kind == CHECK_ERROR:
            place, problem = ".".join(filter(None, (place, error["ctx"]["field"]))), error["ctx"]["problem"]
        case _:
            problem = error["msg"].removeprefix("Input ") + given
    return f"{place}: {problem}" if place else problem


def _check_together(deployments: list[ModelDeployment], teams: list[Team]) -> None:
    if not deployments:
        raise ValueError("holds no ModelDeployment")
    names = Counter(f"metadata.name {d.metadata.name!r}" for d in deployments)
    names.update(f"the served name {name!r}" for d in deployments for name in d.served_names)
    for name, count in names.items():
        if count > 1:
            raise ValueError(f"{name} is used by {count} ModelDeployments; give each its own")
    for name, count in Counter(team.metadata.name for team in teams).items():
        if count > 1:
            raise ValueError(f"metadata.name {name!r} is used by {count} Teams; give each its own")
