"""Whether a claim can serve the pods that mount it. Pure."""

from collections.abc import Sequence

from cairn_cli.doctor.report import Finding, size
from cairn_crds.quantities import to_bytes
from cairn_operator.naming import Object

_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"


def judge_claim(name: str, claim: Object | None, classes: Sequence[Object], pods: int, weight_bytes: int) -> Finding:
    """`classes` are the cluster's storage classes, which matter only until the claim is bound."""
    topic = f"claim {name}"
    if claim is None:
        return Finding(topic, "failed", "It is in neither the namespace nor the file.")
    spec, status = claim["spec"], claim.get("status", {})
    modes, phase = spec["accessModes"], status.get("phase", "Pending")
    capacity = to_bytes((status.get("capacity") or spec["resources"]["requests"])["storage"])
    state = f"It is {phase}, with {size(capacity)}, as {' and '.join(modes)}."
    if phase == "Lost":
        return Finding(topic, "failed", f"{state} Its volume is gone.")
    if capacity < weight_bytes:
        return Finding(topic, "failed", f"{state} The weights take {size(weight_bytes)}.")
    if pods > 1 and modes == ["ReadWriteOncePod"]:
        return Finding(topic, "failed", f"{state} {pods} pods mount it, so use ReadWriteMany.")
    if phase != "Bound" and not any(_provides(one, spec.get("storageClassName")) for one in classes):
        wanted = f"the class {spec['storageClassName']!r}" if "storageClassName" in spec else "a default class"
        return Finding(topic, "warning", f"{state} The cluster lacks {wanted}, so it needs a volume made by hand.")
    if pods > 1 and not {"ReadWriteMany", "ReadOnlyMany"}.intersection(modes):
        return Finding(topic, "warning", f"{state} So its {pods} pods must all be on one node.")
    return Finding(topic, "passed", state)


def _provides(storage_class: Object, wanted: str | None) -> bool:
    metadata = storage_class["metadata"]
    is_default = metadata.get("annotations", {}).get(_DEFAULT_CLASS) == "true"
    return bool(is_default if wanted is None else metadata["name"] == wanted)
