"""The chart's roles for users, and moving Cairn to another namespace."""

import subprocess
from dataclasses import replace

from tests.rigs.kube import CHART, model_deployment, names, run, scratch_namespace, soon


def can(namespace, user, verb, kind, *flags):
    command = ["kubectl", "auth", "can-i", verb, f"{kind}.serving.cairn.dev", f"--as={user}", *flags]
    return subprocess.run([*command, "--namespace", namespace.name], capture_output=True).returncode == 0


def test_editors_become_model_owners_only_when_asked_and_nothing_more(team):
    for role in ("view", "edit"):
        team.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    soon(lambda: can(team, "view", "list", "modeldeployments") and can(team, "edit", "list", "teams"))
    assert not can(team, "edit", "create", "modeldeployments")

    run("helm", "upgrade", "cairn", CHART, "--namespace=cairn", "--set=rbac.aggregateToEdit=true")
    try:
        soon(lambda: can(team, "edit", "create", "modeldeployments"))
        assert can(team, "edit", "patch", "modeldeployments", "--subresource=scale")
        assert not can(team, "edit", "patch", "modeldeployments", "--subresource=status")
        assert not can(team, "edit", "create", "teams")
        assert not can(team, "view", "create", "modeldeployments")
        assert "servednames" not in run("kubectl", "get", "clusterrole", "admin", "edit", "view", "--output=json")
    finally:
        run("helm", "upgrade", "cairn", CHART, "--namespace=cairn", "--reset-values")


def test_a_reinstall_into_another_namespace_takes_over_the_models(installation, team):
    def admitted():
        peers = (policy["spec"]["ingress"][0]["from"][0] for policy in team.list("networkpolicies"))
        return [peer["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"] for peer in peers]

    def move(old, new):
        run("helm", "uninstall", "cairn", f"--namespace={old}")
        run("helm", "install", "cairn", CHART, f"--namespace={new}", "--take-ownership")

    with installation.operator():
        team.apply(model_deployment("m", engine={"type": "llamacpp"}, model={"source": "pvc://weights/model.gguf"}))
        soon(lambda: admitted() == ["cairn"])
    with scratch_namespace() as other:
        move("cairn", other.name)
        try:
            run("helm", "upgrade", "cairn", CHART, f"--namespace={other.name}")
            installation.empty_redis()
            with replace(installation, system=other).operator(f"--namespace={other.name}"):
                soon(lambda: admitted() == [other.name] and "m" in installation.catalog())
            assert names(team.list("mdep")) == ["m"]
        finally:
            move(other.name, "cairn")
