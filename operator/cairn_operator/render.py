"""`cairn render`: what the operator creates in an empty cluster, up to the workers."""

from collections.abc import Iterable

from cairn_crds.manifest import dump_yaml
from cairn_crds.model_deployment import ModelDeployment
from cairn_operator import objects
from cairn_operator.adapters import plan_adapters
from cairn_operator.installation import Installation
from cairn_operator.jobs import check_job, download_job, resolve_job
from cairn_operator.naming import Object
from cairn_operator.observed import Observed
from cairn_operator.plan import supporting_objects


def render(deployment: ModelDeployment, installation: Installation) -> list[Object]:
    """The token's Secret is empty, and a branch is not resolved: both happen only in a cluster."""
    spec = deployment.spec
    workloads = [objects.workload(deployment, role, spec.replicas(role), installation) for role in spec.roles]
    jobs = filter(None, (job(deployment, installation) for job in (download_job, resolve_job, check_job)))
    adapters = filter(None, (one.job for one in plan_adapters(deployment, Observed(), installation)))
    supporting = supporting_objects(deployment, workloads, installation)
    return [objects.token_secret(deployment, None), *jobs, *adapters, *supporting, *workloads]


def render_yaml(deployments: Iterable[ModelDeployment]) -> str:
    return dump_yaml(one for deployment in deployments for one in render(deployment, Installation()))
