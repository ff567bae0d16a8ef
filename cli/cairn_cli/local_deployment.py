"""ModelDeployments and Teams as `cairn up` runs them: the manifest's own Secrets stand in for the cluster's."""

import logging
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import click
import platformdirs

from cairn_cli.processes import PYTHON
from cairn_crds.engine import EnvVar
from cairn_crds.manifest import Manifest, ManifestError, load_manifest
from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.resource import SecretKeyRef
from cairn_engines.registry import runtime_of
from cairn_engines.revision import digest
from cairn_engines.weights import Weights
from cairn_operator.team_keys import check_teams
from cairn_store.catalog import Lora, TeamEntry
from cairn_worker.weights.gguf_file import find_gguf, find_projector
from cairn_worker.weights.sources import SourceError

log = logging.getLogger(__name__)

_CLUSTER_SOURCES = {"pvc": "a claim", "oci": "an image volume"}


@dataclass(frozen=True)
class LocalDeployment:
    resource: ModelDeployment
    environment: dict[str, str]
    hub_token: str | None
    """None leaves it to HF_TOKEN, or to the token that `hf auth login` saved."""
    credentials: dict[str, str] = field(default_factory=dict)
    """For downloads from S3."""

    def fetch_weights(self) -> Weights:
        """The weights that every worker loads, whenever it starts: local files, or one commit."""
        spec = self.resource.spec
        weights = Weights.of(spec.model)
        if spec.model.location.scheme == "s3":
            folder = self._download(weights, *(["--gguf"] if runtime_of(spec).loads_gguf else []))
            weights = replace(weights, source=f"file://{folder}")
        if not runtime_of(spec).loads_gguf:  # The engine fetches them itself.
            return replace(weights, revision=self._commit(weights)) if spec.model.location.scheme == "hf" else weights
        try:
            gguf, projector = find_gguf(weights, self.hub_token), find_projector(weights, self.hub_token)
            return Weights(f"file://{gguf}", projector=str(projector) if projector else None)
        except SourceError as error:
            raise click.ClickException(str(error)) from error

    def fetch_adapters(self) -> Iterator[Lora]:
        for adapter in self.resource.spec.model.adapters or ():
            scheme, path = adapter.location
            if scheme != "file":
                path = str(self._download(Weights(adapter.source, adapter.revision), "--adapter"))
            elif not Path(path, "adapter_config.json").is_file():
                raise click.ClickException(f"The adapter {adapter.name}: {path} has no adapter_config.json.")
            yield Lora(adapter.name, path)

    @property
    def hub_environment(self) -> dict[str, str]:
        """The environment for a process that fetches the weights itself."""
        return ({"HF_TOKEN": self.hub_token} if self.hub_token else {}) | self.environment

    def _commit(self, weights: Weights) -> str:
        return self._run("pin", *weights.flags)

    def _download(self, weights: Weights, *flags: str) -> Path:
        """As on a cluster's claim, a folder never changes once it is whole."""
        folder = platformdirs.user_cache_path("cairn") / digest([weights.flags, flags])
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        log.info("Fetching %s, to %s", weights.source, folder)
        self._run("download", *weights.flags, *flags, f"--folder={folder}", f"--report={os.devnull}")
        return folder

    def _run(self, module: str, *flags: str) -> str:
        command = [*PYTHON, f"cairn_worker.weights.{module}", *flags]
        environment = os.environ | self.hub_environment | self.credentials
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if result.returncode:
            raise click.ClickException(result.stderr.strip())
        return result.stdout.strip()


def read_resources(file: Path) -> tuple[list[LocalDeployment], list[TeamEntry]]:
    try:
        manifest = load_manifest(file, has_namespaces=False)
        if not any(deployment.spec.decode.replicas for deployment in manifest.deployments):
            raise ValueError("spec.decode.replicas is 0, so nothing would serve.")
        return [_to_local(deployment, manifest) for deployment in manifest.deployments], _teams(manifest)
    except ManifestError as error:
        raise click.ClickException(str(error)) from error
    except ValueError as error:
        raise click.ClickException(f"{file}: {error}") from error


def _teams(manifest: Manifest) -> list[TeamEntry]:
    checked = check_teams(manifest.teams, {name: secret.values for name, secret in manifest.secrets.items()})
    for entry, problems in checked:
        if problems:
            raise ValueError(f"Team {entry.name}: {problems[0].message}")
    return [team.entry for team in checked]


def _to_local(deployment: ModelDeployment, manifest: Manifest) -> LocalDeployment:
    spec = deployment.spec
    if (executable := runtime_of(spec).executable) and not shutil.which(executable):
        given = spec.engine.type if "type" in spec.engine.model_fields_set else f"{spec.engine.type} (the default)"
        raise ValueError(
            f"spec.engine.type is {given}, and there is no `{executable}` command on PATH. "
            "Install it, set the type to llamacpp, or start the servers yourself and use `cairn route`."
        )
    if runtime_of(spec).is_paired(spec) and not spec.replicas("prefill"):
        raise ValueError(f"spec.prefill.replicas is 0, and {spec.engine.type}'s decode workers cannot serve alone.")
    for role in spec.roles:
        if spec.pool(role).nodes > 1:
            raise ValueError(f"spec.{role}.nodes is above 1, which needs a cluster. Give the pool more gpus instead.")
    adapters = (("adapters", adapter.location) for adapter in spec.model.adapters or ())
    for place, source in (("source", spec.model.location), *adapters):
        if kind := _CLUSTER_SOURCES.get(source.scheme):
            cause = f"spec.model.{place} is {kind}, which only a cluster has."
            raise ValueError(f"{cause} Write a file://, hf:// or s3:// source.")
    values = {variable.name: _value(variable, manifest) for variable in spec.engine.env}
    environment = {name: value for name, value in values.items() if value is not None}
    reference = spec.model.token_secret_ref
    hub_token = _secret_text(reference, manifest) if reference else None
    # If the file lacks the Secret, the user's own AWS settings apply.
    secret = manifest.secrets.get(spec.model.credentials_secret_ref.name) if spec.model.credentials_secret_ref else None
    return LocalDeployment(deployment, environment, hub_token, secret.values if secret else {})


def _value(variable: EnvVar, manifest: Manifest) -> str | None:
    if variable.value_from is None:
        return variable.value or ""
    reference = variable.value_from.secret_key_ref
    if reference is None:
        raise ValueError(f"spec.engine.env: {variable.name} needs a cluster. Give it a value or a secretKeyRef.")
    text = _secret_text(reference, manifest)
    if text is None and not reference.optional:
        raise ValueError(
            f"spec.engine.env: {variable.name} needs the key {reference.key} of the Secret {reference.name}. "
            "Add the Secret to this file."
        )
    return text


def _secret_text(reference: SecretKeyRef, manifest: Manifest) -> str | None:
    secret = manifest.secrets.get(reference.name)
    return secret.values.get(reference.key) if secret else None
