"""Whether a cluster's nodes, if they were empty, could run a file's pods. Pure."""

from collections import Counter
from collections.abc import Iterator, Sequence

from cairn_cli.doctor.needs import Needs, is_gpu, is_rdma, judge_drivers
from cairn_cli.doctor.report import Finding, size
from cairn_operator.naming import GPU, Object, as_text
from cairn_operator.node_capacity import allocatable, labelled


def describe_nodes(nodes: Sequence[Object]) -> Iterator[Finding]:
    """By kind, so that the report is short and names no node."""
    for kind, count in Counter(map(_describe, nodes)).items():
        yield Finding("nodes", "note", f"{count} with {kind}.")


def judge_nodes(needs: Needs, nodes: Sequence[Object]) -> Iterator[Finding]:
    selector = needs.pod.get("nodeSelector", {})
    matching = labelled(nodes, selector)
    if not matching:
        yield Finding("labels", "failed", _no_match(selector, nodes))
        return
    yield Finding("labels", "passed", f"Nodes with {as_text(selector) or 'any labels'}: {len(matching)}.")
    if not (usable := [node for node in matching if not _barriers(needs, node)]):
        barriers = ", ".join(sorted({taint for node in matching for taint in _barriers(needs, node)}))
        yield Finding("taints", "failed", f"Each of them has a taint that the pod does not tolerate: {barriers}.")
        return
    if unread := [field for field in ("affinity", "resourceClaims") if needs.pod.get(field)]:
        yield Finding("placement", "unknown", f"The pod has {' and '.join(unread)}, which this does not weigh.")

    for resource, amount in needs.resources.items():
        most = max(allocatable(node, resource) for node in usable)
        detail = f"A pod needs {_shown(resource, amount)}, and a node has up to {_shown(resource, most)}."
        topic = "cards" if is_gpu(resource) else "RDMA" if is_rdma(resource) else "resources"
        yield Finding(topic, "passed" if amount <= most else "failed", detail)
    if needs.wants_rdma and not any(map(is_rdma, needs.resources)):
        offered = ", ".join(sorted({name for node in usable for name in _offers(node) if is_rdma(name)})) or "none"
        cause = "The pod asks for no RDMA device, and GPUs in different pods are slow to reach each other over TCP."
        yield Finding("RDMA", "warning", f"{cause} The nodes offer: {offered}.")

    able = candidates(needs, nodes) or usable
    if needs.gpus:
        yield judge_drivers(map(_driver, able), is_cairns_image=needs.deployment.spec.engine.image is None)
    if needs.gpus and any(_label(node, f"{GPU}.replicas") not in ("", "0", "1") for node in able):
        yield Finding("cards", "warning", "Some are shared, so other pods may hold part of their memory.")
    if needs.shared_memory:
        yield _judge_shared_memory(needs, able)


def judge_room(pools: Sequence[Needs], nodes: Sequence[Object]) -> Finding:
    """Places all the pods together, those with the least choice first."""
    free = {_name(node): _offers(node) for node in nodes}
    left: Counter[str] = Counter()
    for needs in sorted(pools, key=lambda one: (len(candidates(one, nodes)), -one.gpus)):
        pods = needs.pods
        for room in (free[_name(node)] for node in candidates(needs, nodes)):
            placed = int(min([pods, *(room[name] // amount for name, amount in needs.resources.items())]))
            room.update({name: room[name] - placed * amount for name, amount in needs.resources.items()})
            pods -= placed
        left[f"{needs.deployment.metadata.name} {needs.role}"] += pods
    if unplaced := ", ".join(f"{count} of {pool}" for pool, count in left.items() if count):
        return Finding("room", "failed", f"Even on empty nodes, some pods find no place: {unplaced}.")
    return Finding("room", "passed", f"Empty nodes hold all the pods: {sum(needs.pods for needs in pools)}.")


def candidates(needs: Needs, nodes: Sequence[Object]) -> list[Object]:
    return [
        node
        for node in labelled(nodes, needs.pod.get("nodeSelector", {}))
        if not _barriers(needs, node) and all(n <= allocatable(node, name) for name, n in needs.resources.items())
    ]


def device_bytes(needs: Needs, nodes: Sequence[Object]) -> float | None:
    """The least memory that one of the pod's cards may have. With no card, the pod's own."""
    able = candidates(needs, nodes)
    if not needs.gpu_resource:
        return needs.memory_limit or min((allocatable(node, "memory") for node in able), default=None)
    # A MIG profile's label is named after its resource, as a whole card's is.
    mib = [_label(node, f"{needs.gpu_resource.removesuffix('.shared')}.memory") for node in able]
    return min(map(int, mib)) * 2**20 if mib and all(map(str.isdigit, mib)) else None


def _judge_shared_memory(needs: Needs, nodes: Sequence[Object]) -> Finding:
    most = needs.memory_limit or min(allocatable(node, "memory") for node in nodes)
    holder = "the memory limit" if needs.memory_limit else "the smallest node's memory"
    detail = f"/dev/shm may grow to {size(needs.shared_memory)}, and counts against {holder} of {size(most)}."
    return Finding("shared memory", "passed" if needs.shared_memory < most else "warning", detail)


def _no_match(selector: dict[str, str], nodes: Sequence[Object]) -> str:
    if not nodes:
        return "The cluster has no node."
    found = {label: sorted({_label(node, label) for node in nodes} - {""}) for label in selector}
    theirs = "; ".join(f"{label}: {', '.join(values) or 'on no node'}" for label, values in found.items())
    unset = any(is_gpu(label) and not values for label, values in found.items())
    return f"No node has {as_text(selector)}. They have {theirs}." + " Is GPU feature discovery installed?" * unset


def _barriers(needs: Needs, node: Object) -> list[str]:
    """A node that is not ready has a taint that says so."""

    def tolerates(given: Object, taint: Object) -> bool:
        same_value = given.get("operator") == "Exists" or given.get("value", "") == taint.get("value", "")
        return same_value and all(given.get(field) in (None, "", taint[field]) for field in ("key", "effect"))

    taints = [taint for taint in node["spec"].get("taints", ()) if taint["effect"] != "PreferNoSchedule"]
    if node["spec"].get("unschedulable"):
        taints.append({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"})
    return [one["key"] for one in taints if not any(tolerates(its, one) for its in needs.pod.get("tolerations", ()))]


def _describe(node: Object) -> str:
    devices = [_shown(name, count) for name, count in _offers(node).items() if count and "/" in name]
    parts = [_shown("cpu", allocatable(node, "cpu")), f"{allocatable(node, 'memory') / 2**30:.0f} GiB", *devices]
    traits = ("product", "memory", "family", "compute.major", "compute.minor")
    parts += [f"gpu.{trait}={value}" for trait in traits if (value := _label(node, f"{GPU}.{trait}"))]
    return ", ".join(parts + [f"driver {driver}" for driver in [_driver(node)] if driver])


def _driver(node: Object) -> str:
    """Older releases of feature discovery set only the last of these."""
    names = ("driver-version.full", "driver-version.major", "driver.major")
    return next(filter(None, (_label(node, f"nvidia.com/cuda.{name}") for name in names)), "")


def _shown(resource: str, amount: float) -> str:
    is_bytes = resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")
    return f"{size(amount)} of {resource}" if is_bytes else f"{amount:g} {resource}"


def _offers(node: Object) -> dict[str, float]:
    return {name: allocatable(node, name) for name in node.get("status", {}).get("allocatable", {})}


def _label(node: Object, label: str) -> str:
    return str(node["metadata"].get("labels", {}).get(label, ""))


def _name(node: Object) -> str:
    return str(node["metadata"]["name"])
