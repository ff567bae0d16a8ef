"""A cluster, through the user's kubectl. Nothing in it is changed, and no Secret is read."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property

from cairn_cli.doctor import nodes
from cairn_cli.doctor.claims import judge_claim
from cairn_cli.doctor.fit import ModelFiles
from cairn_cli.doctor.needs import Needs, is_gpu, resources_of
from cairn_cli.doctor.programs import ProgramFailed, output_of
from cairn_cli.doctor.report import CannotTell, Finding
from cairn_crds.pod_template import WORKER_CONTAINER
from cairn_operator import naming
from cairn_operator.base_pod import claim_name
from cairn_operator.naming import Object
from cairn_operator.workers import has_condition, is_pooled


class Cluster:
    title = "The cluster of kubectl's current context"

    def __init__(self, namespace: str | None, claims_in_file: Sequence[Object]) -> None:
        self._namespace, self._claims_in_file = namespace, claims_in_file

    @cached_property
    def _nodes(self) -> list[Object]:
        return self._list("nodes")

    def describe(self) -> Iterator[Finding]:
        versions = sorted({node["status"]["nodeInfo"]["kubeletVersion"] for node in self._nodes} - {""})
        yield Finding("cluster", "note", f"Nodes: {len(self._nodes)}. Kubelets: {', '.join(versions) or 'none'}.")
        yield from nodes.describe_nodes(self._nodes)

    def judge_pool(self, needs: Needs) -> Iterator[Finding]:
        return nodes.judge_nodes(needs, self._nodes)

    def device_bytes(self, needs: Needs) -> float | None:
        return nodes.device_bytes(needs, self._nodes)

    def judge_together(self, pools: Sequence[Needs], models: dict[str, ModelFiles]) -> Iterator[Finding]:
        yield nodes.judge_room(pools, self._nodes)
        users: dict[tuple[str | None, str], list[Needs]] = {}
        for needs in pools:
            for name in needs.claims:
                users.setdefault((needs.deployment.metadata.namespace or self._namespace, name), []).append(needs)
        for (namespace, name), its in users.items():
            stored = [one.deployment for one in its if claim_name(one.deployment) == name]
            weights = {one.spec.model.source: models.get(one.served_name) for one in stored}
            try:
                claim = self._claim(name, namespace)
            except ProgramFailed as error:
                yield Finding(f"claim {name}", "failed" if "is invalid" in error.stderr else "unknown", str(error))
                continue
            is_pending = claim is not None and claim["status"].get("phase") != "Bound"
            classes = self._list("storageclasses") if is_pending else []
            weight_bytes = sum(model.weight_bytes for model in weights.values() if model)
            yield judge_claim(name, claim, classes, sum(one.pods for one in its), weight_bytes)

    def kernels_command(self, model: str, namespace: str | None) -> list[str]:
        selector = f"--selector={naming.as_text(naming.MANAGED)}"
        for pod in self._list("pods", selector, namespace=namespace):
            metadata = pod["metadata"]
            serves = is_pooled(pod) and metadata.get("annotations", {}).get(naming.SERVED_NAME) == model
            if serves and has_condition(pod, "Ready") and any(map(is_gpu, resources_of(pod["spec"]))):
                inside = ["exec", metadata["name"], f"--container={WORKER_CONTAINER}", "--"]
                return [*self._kubectl(metadata["namespace"]), *inside, "python3", "-m", "cairn_kernels"]
        raise CannotTell(f"The namespace has no ready worker of {model} with a GPU.")

    def _claim(self, name: str, namespace: str | None) -> Object | None:
        if found := self._list("persistentvolumeclaims", f"--field-selector=metadata.name={name}", namespace=namespace):
            return found[0]
        for claim in self._claims_in_file:
            if (
                claim["metadata"]["name"] == name
                and (claim["metadata"].get("namespace") or self._namespace) == namespace
            ):
                # The server checks it, and fills in its defaults.
                command = [*self._kubectl(namespace), "create", "--dry-run=server", "--output=json", "--filename=-"]
                return dict(json.loads(output_of(*command, given=json.dumps(claim, default=str))))
        return None

    def _list(self, *arguments: str, namespace: str | None = None) -> list[Object]:
        return list(json.loads(output_of(*self._kubectl(namespace), "get", *arguments, "--output=json"))["items"])

    def _kubectl(self, namespace: str | None) -> list[str]:
        namespace = namespace or self._namespace
        return ["kubectl", *([f"--namespace={namespace}"] if namespace else [])]
