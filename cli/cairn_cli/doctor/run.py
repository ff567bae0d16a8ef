"""The doctor's steps, in order."""

import asyncio
import logging
import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

from cairn_cli.doctor.cluster import Cluster
from cairn_cli.doctor.fit import ModelFiles, judge_fit
from cairn_cli.doctor.host import Host
from cairn_cli.doctor.kernels import time_kernels
from cairn_cli.doctor.needs import Needs, needs_of
from cairn_cli.doctor.report import CannotTell, Finding, Report
from cairn_cli.doctor.serving import KEY_VARIABLE, try_model
from cairn_cli.doctor.weights import read_model
from cairn_crds.documents import read_documents
from cairn_crds.manifest import Manifest, ManifestError, load_manifest
from cairn_crds.model_deployment import ModelDeployment
from cairn_operator.naming import Object

Site = Cluster | Host


def run_doctor(
    file: Path | None, cluster: bool, namespace: str | None, url: str | None, model: str | None, limit: int, out: Path
) -> bool:
    """False if anything failed."""
    manifest, pools, claims = _read(file) if file else (Manifest([], [], {}), [], [])
    site: Site = Cluster(namespace, claims) if cluster else Host(file)
    with out.open("w", encoding="utf-8") as opened:
        report = Report(opened, _secrets(manifest))
        system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
        report.write(f"# cairn doctor\n\nCairn {version('cairn-serving')}, {system}, {datetime.now(UTC):%F %R} UTC.")
        try:
            report.section(site.title, site.describe())
            _before_deploying(report, site, manifest, pools)
        except CannotTell as error:
            report.add(Finding("cluster", "failed", str(error)))
        if url:
            _after_deploying(report, site, manifest, url, model, limit)
        report.conclude()
    click.echo(f"The report is in {out}.")
    return not report.counts["failed"]


def _before_deploying(report: Report, site: Site, manifest: Manifest, pools: Sequence[Needs]) -> None:
    models: dict[str, ModelFiles] = {}
    for needs in pools:
        deployment = needs.deployment
        title = f"{deployment.metadata.name}: {needs.role}"
        report.section(title, [_describe(needs), *site.judge_pool(needs)])
        scheme, name = deployment.spec.model.location.scheme, deployment.served_name
        if scheme != "hf" and (scheme != "file" or isinstance(site, Cluster)):
            report.add(Finding("weights", "unknown", "Only those on Hugging Face, or on this machine, are read."))
            continue
        try:
            models[name] = models.get(name) or read_model(deployment, _hub_token(deployment, manifest))
            for finding in judge_fit(needs, models[name], site.device_bytes(needs)):
                report.add(finding)
        except CannotTell as error:
            # The workers may have a token, or a mirror, that this command lacks.
            report.add(Finding("weights", "warning" if scheme == "hf" else "failed", str(error)))
    if pools:
        report.section("The whole file", _guarded("file", site.judge_together(pools, models)))


def _after_deploying(report: Report, site: Site, manifest: Manifest, url: str, model: str | None, limit: int) -> None:
    namespaces = {one.served_name: one.metadata.namespace for one in manifest.deployments}
    wanted: list[str | None] = [model] if model or not namespaces else [*namespaces]
    encoders = {one.served_name for one in manifest.deployments if not one.spec.model.generates}
    for name in wanted:
        report.section(f"{name or 'The first model'}, running")
        if name in encoders:
            report.add(Finding("check", "unknown", "Only a model that generates is tried."))
        elif served := asyncio.run(try_model(url, name, limit, report.add)):
            try:
                report.add(time_kernels(site.kernels_command(served, namespaces.get(served))))
            except CannotTell as error:
                report.add(Finding("kernels", "unknown", str(error)))


def _guarded(topic: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except CannotTell as error:
        yield Finding(topic, "unknown", str(error))


def _describe(needs: Needs) -> Finding:
    """Never the command or the environment, which may hold keys and a template."""
    spec = needs.deployment.spec
    shape = f"Workers: {needs.workers}. Pods in each: {needs.pods_per_worker}. GPUs in each pod: {needs.gpus}."
    return Finding("pool", "note", f"{spec.model.source} on {spec.engine.type}. {shape}")


def _read(file: Path) -> tuple[Manifest, list[Needs], list[Object]]:
    logging.getLogger("cairn_crds").setLevel(logging.WARNING)  # It would say that claims are passed over.
    try:
        manifest = load_manifest(file)
        pools = [needs_of(one, role) for one in manifest.deployments for role in one.spec.roles]
        return manifest, pools, list(_claims(document.value for document in read_documents(file)))
    except ManifestError as error:
        raise click.BadParameter(str(error), param_hint="FILE") from error
    except ValueError as error:
        raise click.BadParameter(f"{file}: {error}", param_hint="FILE") from error


def _claims(documents: Iterable[Any]) -> Iterator[Object]:
    for document in documents:
        match document:
            case {"items": list(items)}:
                yield from _claims(items)
            case {"kind": "PersistentVolumeClaim", "metadata": {"name": str()}}:
                yield document


def _hub_token(deployment: ModelDeployment, manifest: Manifest) -> str | None:
    reference = deployment.spec.model.token_secret_ref
    secret = manifest.secrets.get(reference.name) if reference else None
    return secret.values.get(reference.key) if secret and reference else None


def _secrets(manifest: Manifest) -> list[str]:
    in_file = [value for secret in manifest.secrets.values() for value in secret.values.values()]
    return in_file + [os.environ.get(name, "") for name in (KEY_VARIABLE, "HF_TOKEN")]
