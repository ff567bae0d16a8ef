"""A cluster, through `kubectl` and `helm`, as its users have it."""

import base64
import json
import re
import subprocess
import uuid
from contextlib import contextmanager
from dataclasses import dataclass

from tests.rigs.services import ROOT, eventually

CHART = str(ROOT / "charts/cairn")
COMMIT = "c" * 40
GPU = "nvidia.com/gpu"
OWNED = "deployments,statefulsets,replicasets,jobs,pods,services,secrets,poddisruptionbudgets,networkpolicies"


class Refused(Exception):
    pass


def run(*command, given=None):
    ran = subprocess.run(command, input=given, capture_output=True, text=True)
    if ran.returncode:
        raise Refused(ran.stderr)
    return ran.stdout


def soon(condition, timeout_s=120):
    return eventually(condition, timeout_s, every_s=0.5)


def model_deployment(name, **spec):
    spec = {"model": {"source": "hf://org/repo"}} | spec
    return {
        "apiVersion": "serving.cairn.dev/v1alpha1",
        "kind": "ModelDeployment",
        "metadata": {"name": name},
        "spec": spec,
    }


def resource(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


@dataclass(frozen=True)
class Namespace:
    name: str

    def kubectl(self, *arguments, given=None):
        return run("kubectl", "--namespace", self.name, *arguments, given=given)

    def apply(self, *documents, flags=()):
        return self.kubectl("apply", "--filename=-", *flags, given="\n".join(map(json.dumps, documents)))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def list(self, kinds, selector=""):
        return self.get(kinds, "--selector", selector)["items"]

    def patch(self, name, **spec):
        self.kubectl("patch", "mdep", name, "--type=merge", "--patch", json.dumps({"spec": spec}))

    def delete_models(self):
        """And free their names."""
        self.kubectl("delete", "mdep", "--all")
        if ours := names(one for one in self.list("servednames") if one["spec"]["namespace"] == self.name):
            self.kubectl("delete", "servednames", "--wait=false", *ours)

    def pods(self, name, **labels):
        wanted = {"deployment": name} | labels
        return self.list("pods", ",".join(f"serving.cairn.dev/{label}={value}" for label, value in wanted.items()))

    def secret(self, name, key):
        return base64.b64decode(self.get("secret", name)["data"][key]).decode()

    def status(self, name):
        return self.get("mdep", name).get("status", {})

    def condition(self, name, kind, *, timeout_s=120, **wanted):
        """Waits until the condition, as of the newest spec, has these fields."""
        seen = []

        def found():
            deployment = self.get("mdep", name)
            seen[:] = deployment.get("status", {}).get("conditions", [])
            fields = wanted | {"type": kind, "observedGeneration": deployment["metadata"]["generation"]}
            return next((condition for condition in seen if fields.items() <= condition.items()), None)

        try:
            return soon(found, timeout_s)
        except AssertionError:
            raise AssertionError(f"{kind} never had {wanted}:\n{seen}\n{self.kubectl('get', 'pods')}") from None

    def settled(self, name, timeout_s=180):
        """Waits for the end of a rollout or of scaling, and returns the revision."""
        self.condition(name, "Progressing", status="False", timeout_s=timeout_s)
        return self.status(name)["revision"]

    def events(self, name):
        events = self.get(
            "events", "--field-selector", f"involvedObject.kind=ModelDeployment,involvedObject.name={name}"
        )
        return [(event["type"], event["reason"], event["message"]) for event in events["items"]]


def restricted_namespace(name):
    namespace = resource("Namespace", name)
    namespace["metadata"]["labels"] = {
        f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
    }
    Namespace(name).apply(namespace)
    return Namespace(name)


@contextmanager
def scratch_namespace():
    namespace = restricted_namespace(f"test-{uuid.uuid4().hex[:8]}")
    try:
        yield namespace
    finally:
        namespace.delete_models()
        namespace.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
        namespace.kubectl("delete", "namespace", namespace.name, "--wait=false")


def served_names():
    return {one["spec"]["name"]: one for one in Namespace("default").list("servednames")}


_LITTLE = {"cpu": "100m", "memory": "256Mi"}
SMALL = {"podTemplate": {"spec": {"containers": [{"name": "worker", "resources": {"requests": _LITTLE}}]}}}
"""In place of what a pod with GPUs asks for, which the test's node does not have."""


def set_gpus(node, count):
    """A number for the scheduler. Pods get no device."""
    status = {"status": {part: {GPU: str(count)} for part in ("capacity", "allocatable")}}
    run("kubectl", "patch", "node", node, "--subresource=status", "--type=merge", "--patch", json.dumps(status))


def writes():
    """The API server's own count of writes to the kinds that the operator may write, failed ones too."""
    kinds = "modeldeployments|teams|servednames|deployments|statefulsets|jobs|services|secrets"
    kinds += "|poddisruptionbudgets|networkpolicies"
    # Only Kubernetes deletes a whole collection, seconds after an earlier test has deleted its namespace.
    verbs = r'verb="(?:POST|PUT|PATCH|APPLY)"|scope="resource".*verb="DELETE"'
    line = rf'apiserver_request_total{{.*resource="({kinds})".*(?:{verbs}).*}} (\d+)'
    return sum(int(count) for _, count in re.findall(line, run("kubectl", "get", "--raw", "/metrics")))


def pod_of(worker):
    """A worker's name is NAMESPACE/POD."""
    return worker.partition("/")[2]


def names(objects):
    return sorted(one["metadata"]["name"] for one in objects)
