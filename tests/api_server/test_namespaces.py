"""No namespace can take, break or reach what is another's."""

import json

import pytest

from tests.api_server.kubelet import LLAMACPP, model_deployment, named, placed, serve, start
from tests.rigs.kube import Refused, names, resource, run, scratch_namespace, served_names, soon


def test_a_name_outlasts_a_gap_and_moves_only_by_its_record(team, installation):
    def tokens():
        return {name: entry["token"] for name, entry in installation.catalog().items()}

    with scratch_namespace() as staging:
        with installation.operator():
            team.apply(named("m", "flash", "default"))
            team.condition("m", "Ready")
            team.kubectl("delete", "mdep", "m")
        installation.empty_redis()
        with installation.operator():
            staging.apply(named("m", "flash"), named("other", "other", "default"))
            for name in ("m", "other"):
                assert f"the namespace {team.name}" in staging.condition(name, "Ready", reason="NameTaken")["message"]
            forged = json.dumps({"status": {"servedNames": ["flash"]}})
            staging.kubectl("patch", "mdep", "m", "--subresource=status", "--type=merge", "--patch", forged)
            soon(lambda: not staging.status("m")["servedNames"])
            assert {name: one["aliases"] for name, one in installation.catalog().items()} == {"other": []}

            team.apply(named("m", "flash"))
            team.condition("m", "Ready", reason="Unschedulable")
            assert tokens()["flash"] == team.secret("m-cairn-token", "token")

            record, move = served_names()["flash"]["metadata"]["name"], {"spec": {"namespace": staging.name}}
            patch = ["kubectl", "patch", "servedname", record, "--type=merge", "--patch", json.dumps(move)]
            staging.kubectl("create", "role", "all", "--verb=*", "--resource=*.*")
            staging.kubectl("create", "rolebinding", "all", "--role=all", "--user=owner")
            for user in ("owner", "system:serviceaccount:cairn:cairn-operator"):
                with pytest.raises(Refused, match="forbidden"):
                    run(*patch, f"--as={user}")
            run(*patch)
            team.condition("m", "Ready", reason="NameTaken")
            soon(lambda: tokens().get("flash") == staging.secret("m-cairn-token", "token"))


def test_a_name_that_was_served_before_there_were_records_keeps_its_owner(team, installation):
    with scratch_namespace() as older:
        older.apply(named("m", "flash"))
        team.apply(named("m", "flash"))
        held = json.dumps({"status": {"servedNames": ["flash"]}})
        team.kubectl("patch", "mdep", "m", "--subresource=status", "--type=merge", "--patch", held)
        with installation.operator():
            older.condition("m", "Ready", reason="NameTaken")
            assert served_names()["flash"]["spec"]["namespace"] == team.name


def test_only_its_own_pods_are_workers_and_their_names_are_unique(team, operator, installation, add_node):
    def workers():
        return {one["name"]: one["url"] for one in installation.catalog()["m"]["workers"]}

    add_node("plain", 0)
    team.apply(model_deployment("m", engine=LLAMACPP))
    [pod] = placed(team, "m", 1)
    labels = {key: value for key, value in pod["metadata"]["labels"].items() if key != "pod-template-hash"}
    metadata = {"name": "stray", "labels": labels, "annotations": pod["metadata"]["annotations"]}
    team.apply(resource("Pod", "stray", spec=pod["spec"]) | {"metadata": metadata})
    start(team, "stray", "10.0.0.9")
    start(team, pod["metadata"]["name"], "fd00::1")
    team.condition("m", "Ready", status="True")
    assert workers() == {f"{team.name}/{pod['metadata']['name']}": "http://[fd00::1]:8000"}
    assert team.status("m")["decode"]["replicas"] == 1


def test_a_secret_that_the_operator_did_not_make_is_no_token(team, operator, installation):
    team.apply(resource("Secret", "m-cairn-token", stringData={"token": "mine\r\nx-header: 1"}))
    team.apply(model_deployment("m", engine=LLAMACPP))
    assert "m-cairn-token" in team.condition("m", "Degraded", reason="SecretInvalid")["message"]
    assert (team.list("deployments"), "mine" in installation.catalog_text()) == ([], False)
    team.kubectl("delete", "secret", "m-cairn-token")
    soon(lambda: team.list("deployments"))


def test_in_cairns_namespace_nothing_starts_that_could_reach_its_account_or_keys(api_server, operator):
    def pod(**spec):
        return {"podTemplate": {"spec": spec}}

    key = {"name": "cairn-admin-key", "key": "key"}
    routes = {
        "serviceAccountName": pod(serviceAccountName="cairn-operator", automountServiceAccountToken=True),
        "volumes": {"prefill": pod(volumes=[{"name": "v", "projected": {"sources": [{"serviceAccountToken": {}}]}}])},
        "envFrom": pod(containers=[{"name": "worker", "envFrom": [{"secretRef": {"name": "cairn-redis"}}]}]),
        "valueFrom": {"engine": {"env": [{"name": "A", "valueFrom": {"secretKeyRef": key}}]}},
        "tokenSecretRef": {"model": {"source": "hf://a/b", "tokenSecretRef": key}},
        "labels": {"podTemplate": {"metadata": {"labels": {"app.kubernetes.io/component": "router"}}}},
    }
    checked = {"rollout": {"check": {"enabled": True}}}
    api_server.apply(*(model_deployment(field.lower(), **spec, **checked) for field, spec in routes.items()))
    try:
        for field in routes:
            assert field in api_server.condition(field.lower(), "Ready", reason="WrongNamespace")["message"]
        assert api_server.list("deployments,jobs", "serving.cairn.dev/deployment") == []
        api_server.patch("labels", podTemplate=None)
        soon(lambda: api_server.list("deployments", "serving.cairn.dev/deployment=labels"))
    finally:
        api_server.delete_models()


@pytest.mark.parametrize("depth", [300, 9900])
def test_one_bad_resource_stops_no_other(team, installation, add_node, depth):
    def create(name, kwargs):
        document = json.dumps(model_deployment(name, model={"source": "hf://a/b", "chatTemplateKwargs": "HERE"}))
        path = f"/apis/serving.cairn.dev/v1alpha1/namespaces/{team.name}/modeldeployments"
        run("kubectl", "create", "--raw", path, "--filename=-", given=document.replace('"HERE"', kwargs))

    def message(name):
        query = '--output=jsonpath={.status.conditions[?(@.reason=="InvalidSpec")].message}'
        return soon(lambda: team.kubectl("get", "mdep", name, query))

    deep = '{"a":' * depth + "1" + "}" * depth
    add_node("plain", 0)
    create("before", deep)
    with installation.operator():
        create("after", deep)
        team.apply(model_deployment("wide", podTemplate={"spec": {"volumes": [{}] * 40_000}}))
        assert "over 5,000 values" in message("wide")
        long = model_deployment("long", podTemplate={"metadata": {"annotations": {"a": "a" * 2**19}}})
        team.kubectl("create", "--filename=-", given=json.dumps(long))
        assert "over 512 KiB" in message("long")
        create("huge", json.dumps({"a": "x" * 500_000}))
        team.apply(model_deployment("m", engine=LLAMACPP))
        [pod] = serve(team, 1)
        for name in ("before", "after"):
            assert "chatTemplateKwargs: is nested more than" in message(name)
        assert "bytes as JSON" in message("huge")
        assert (list(installation.catalog()), len(names(team.list("deployments")))) == (["m"], 1)

        team.patch("m", model={"chatTemplateKwargs": {"a": "x" * 70_000}})
        assert (bool(message("m")), len(installation.catalog()["m"]["workers"])) == (True, 1)
        team.kubectl("delete", "pod", pod, "--force", "--grace-period=0")
        soon(lambda: installation.catalog()["m"]["workers"] == [])
        assert not installation.catalog()["m"]["expects_workers"]


def test_a_pod_that_has_gone_leaves_the_catalog_though_its_workload_cannot_be_read(team, installation, add_node):
    add_node("plain", 0)
    with installation.operator(passes_fail=True):
        team.apply(model_deployment("m", engine=LLAMACPP))
        [pod] = serve(team, 1)
        soon(lambda: installation.catalog().get("m", {}).get("workers"))
        [workload] = names(team.list("deployments"))
        broken = {"spec": {"paused": True, "template": {"metadata": {"annotations": {"serving.cairn.dev/nodes": "0"}}}}}
        team.kubectl("patch", "deployment", workload, "--patch", json.dumps(broken))
        team.kubectl("delete", "pod", pod, "--force")
        soon(lambda: not installation.catalog()["m"]["workers"])
