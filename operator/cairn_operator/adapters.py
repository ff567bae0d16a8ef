"""A ModelDeployment's LoRA adapters: where its workers find each, and the Job that puts it there."""

from collections.abc import Iterator
from typing import NamedTuple

from cairn_crds.model import Adapter
from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.revision import digest
from cairn_engines.weights import Weights
from cairn_operator.base_pod import MOUNT, claim_name
from cairn_operator.installation import Installation
from cairn_operator.jobs import Downloads
from cairn_operator.naming import Object
from cairn_operator.observed import Observed
from cairn_operator.workers import has_condition
from cairn_store.catalog import Lora


class PlannedAdapter(NamedTuple):
    lora: Lora
    job: Object | None = None
    """Its download, as it is in the cluster or else as it will be."""
    obstacle: str = ""
    """Why the workers cannot reach it."""


def plan_adapters(
    deployment: ModelDeployment, observed: Observed, installation: Installation
) -> Iterator[PlannedAdapter]:
    """A running worker sees new files on the claim that it has, but can mount no other."""
    model = deployment.spec.model
    downloads = Downloads(deployment, installation) if model.adapters and model.cache else None
    for adapter in model.adapters or ():
        if adapter.name in observed.taken_names:
            continue
        scheme, place = adapter.location
        claim, _, path = place.partition("/")
        if scheme == "file":
            yield PlannedAdapter(Lora(adapter.name, place))
        elif scheme == "pvc" and claim == claim_name(deployment):
            yield PlannedAdapter(Lora(adapter.name, f"{MOUNT}/{path}"))
        elif scheme != "pvc" and downloads:
            yield _downloaded(adapter, downloads, observed)
        else:
            need = "must be on the model's own claim" if scheme == "pvc" else "needs model.cache, to be downloaded to"
            yield PlannedAdapter(Lora(adapter.name, ""), obstacle=f"The adapter {adapter.name} {need}.")


def _downloaded(adapter: Adapter, downloads: Downloads, observed: Observed) -> PlannedAdapter:
    folder = f"{MOUNT}/cairn/adapter-{digest([adapter.source, adapter.revision])}"
    flags = [*Weights(adapter.source, adapter.revision).flags, "--adapter", f"--folder={folder}"]
    wanted = downloads.job(flags)
    job = observed.find(wanted) or wanted
    # Until the Job is done, it answers from where it was.
    before = next((one.path for one in observed.status.adapters if one.name == adapter.name), "")
    return PlannedAdapter(Lora(adapter.name, folder if has_condition(job, "Complete") else before), job)
