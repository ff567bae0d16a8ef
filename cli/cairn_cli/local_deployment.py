"""ModelDeployments and Teams as `cairn up` runs them: the manifest's own Secrets stand in for the cluster's."""

import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import click

from cairn_cli.processes import PYTHON
from cairn_crds.engine import EnvVar
from cairn_crds.manifest import Manifest, ManifestError, load_manifest
from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.resource import SecretKeyRef
from cairn_engines.registry import runtime_of
from cairn_engines.weights import Weights
from cairn_operator.team_keys import check_teams
from cairn_store.catalog import TeamEntry
from cairn_worker.weights.gguf_file import find_gguf, find_projector
from cairn_worker.weights.sources import SourceError


@dataclass(frozen=True)
class LocalDeployment:
    resource: ModelDeployment
    environment: dict[str, str]
    hub_token: str | None
    """None leaves it to HF_TOKEN, or to the token that `hf auth login` saved."""

    def fetch_weights(self) -> Weights:
        """The weights that every worker loads, whenever it starts: local files, or one commit."""
        spec = self.resource.spec
        weights = Weights.of(spec.model)
        if not runtime_of(spec).loads_gguf:  # The engine fetches them itself.
            return replace(weights, revision=self._commit(weights)) if spec.model.location.scheme == "hf" else weights
        try:
            gguf, projector = find_gguf(weights, self.hub_token), find_projector(weights, self.hub_token)
            return Weights(f"file://{gguf}", projector=str(projector) if projector else None)
        except SourceError as error:
            raise click.ClickException(str(error)) from error

    @property
    def hub_environment(self) -> dict[str, str]:
        """The environment for a process that fetches the weights itself."""
        return ({"HF_TOKEN": self.hub_token} if self.hub_token else {}) | self.environment

    def _commit(self, weights: Weights) -> str:
        command, environment = [*PYTHON, "cairn_worker.weights.pin", *weights.flags], os.environ | self.hub_environment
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
    if spec.model.location.scheme == "pvc":
        raise ValueError("spec.model.source is a claim, which only a cluster has. Write a file:// or hf:// source.")
    values = {variable.name: _value(variable, manifest) for variable in spec.engine.env}
    environment = {name: value for name, value in values.items() if value is not None}
    reference = spec.model.token_secret_ref
    return LocalDeployment(deployment, environment, _secret_text(reference, manifest) if reference else None)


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
