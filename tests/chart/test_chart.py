"""What `helm template` makes of the chart. No cluster is needed."""

import json
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from cairn_crds.manifest import load_manifest
from cairn_operator import render as operator
from cairn_operator.installation import Installation
from cairn_operator.objects import network_policy
from tests.rigs.prometheus import ALERTS, DASHBOARD, promtool

pytestmark = pytest.mark.smoke

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "cairn"
COMPONENTS = ["operator", "redis", "router"]
EXPOSED = {"ingress": {"enabled": True}, "httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]}}


def template(values=None, *, release="cairn", chart=CHART, kubernetes="1.30.0"):
    command = ["helm", "template", release, chart, "--namespace=serving", f"--kube-version={kubernetes}", "--values=-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render(values=None, **options):
    result = template(values, **options)
    assert result.returncode == 0, result.stderr
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in yaml.safe_load_all(result.stdout) if item}


def pod(objects, component):
    return objects[f"Deployment/cairn-{component}"]["spec"]["template"]


def container(objects, component):
    (only,) = pod(objects, component)["spec"]["containers"]
    return only


def env(objects, component):
    return {
        variable["name"]: variable.get("value") or variable["valueFrom"]["secretKeyRef"]
        for variable in container(objects, component)["env"]
    }


def selected(objects, selector):
    return [name for name in COMPONENTS if selector.items() <= pod(objects, name)["metadata"]["labels"].items()]


@pytest.fixture(scope="module")
def default():
    return render()


def test_the_output_is_the_same_every_time():
    assert render(EXPOSED) == render(EXPOSED)


def test_the_workers_network_policy_admits_the_routers_and_the_workers_alone(default):
    [deployment] = load_manifest(ROOT / "examples/local.yaml").deployments
    policy = network_policy(deployment, Installation("serving"))["spec"]
    [routers], [peers] = (rule["from"] for rule in policy["ingress"])
    assert selected(default, routers["podSelector"]["matchLabels"]) == ["router"]
    assert routers["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": "serving"}
    assert peers == {"podSelector": policy["podSelector"]}


def test_there_are_no_hooks_or_secrets_and_only_redis_claim_is_looked_up(default):
    """Argo CD runs no lookup. It then gets no claim, at every sync alike."""
    assert "helm.sh/hook" not in template(EXPOSED).stdout
    parts = (part for path in (CHART / "templates").iterdir() for part in path.read_text().split("{{- define "))
    assert [part.split()[0] for part in parts if "lookup " in part] == ['"cairn.redisPersists"']
    assert not [name for name in default if name.startswith("Secret/")]


def test_the_chart_and_its_images_have_the_version_of_the_package(default):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    assert container(default, "router")["image"] == f"localhost/cairn-control-plane:{version}"


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"rooter": {}}, "rooter"),
        ({"router": {"replica": 3}}, "replica"),
        ({"router": {"resources": {"limit": {}}}}, "limit"),
        ({"router": {"drainSeconds": "10m"}}, "drainSeconds"),
        ({"router": {"service": {"nodePort": 30080}}}, "router.service.type"),
        ({"router": {"mediaOrigins": ["images.example"]}}, "mediaOrigins"),
        ({"router": {"mediaOrigins": ["https://images.example/cats"]}}, "mediaOrigins"),
        ({"router": {"mediaOrigins": ["https://a.example,https://b.example"]}}, "mediaOrigins"),
        ({"router": {"corsOrigins": ["*"]}}, "corsOrigins"),
        ({"router": {"env": [{"name": "A", "value": 1}]}}, "env"),
        ({"router": {"env": [{"name": "CAIRN_REDIS_URL", "value": "a"}]}}, "router.env: the chart sets CAIRN_REDIS"),
        ({"commonLabels": {"app.kubernetes.io/name": "a"}}, "commonLabels: Cairn sets the label"),
        ({"commonLabels": {"rbac.authorization.k8s.io/aggregate-to-edit": "true"}}, "aggregate-to-edit"),
        ({"redis": {"podLabels": {"app.kubernetes.io/component": "router"}}}, "redis.podLabels"),
        ({"image": {"digests": {"vllm": "latest"}}}, "vllm"),
        ({"image": {"digests": {"router": "sha256:" + "a" * 64}}}, "router"),
        ({"redis": {"maxMemory": "256Mi"}}, "maxMemory"),
        ({"redis": {"external": {"url": "cache:6379"}}}, "url"),
        ({"redis": {"external": {"url": "redis://cache", "secretName": "cache"}}}, "only one of"),
        ({"httpRoute": {"enabled": True}}, "httpRoute.parentRefs"),
        ({"monitoring": {"monitors": {"interval": "30"}}}, "interval"),
        ({"monitoring": {"monitors": {"enabled": True, "workers": [{"name": "m"}]}}}, "namespace"),
        ({"monitoring": {"monitors": {"workers": [{"namespace": "a", "name": "m"}]}}}, "monitors.enabled"),
        ({"monitoring": {"alerts": {"enabled": True, "disabled": ["CairnTypo"]}}}, "no alert CairnTypo"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, named):
    result = template(values)
    assert result.returncode != 0
    assert named in result.stderr


def test_a_parent_chart_may_pass_global_values(default):
    assert render({"global": {"team": "a"}}) == default


@pytest.mark.parametrize(("version", "accepted"), [("1.29.9", False), ("1.30.2-eks-1", True)])
def test_kubernetes_must_be_1_30_or_later(version, accepted):
    assert (template(kubernetes=version).returncode == 0) == accepted


@pytest.mark.parametrize(("release", "service"), [("cairn", "cairn"), ("prod", "prod-cairn"), ("a" * 53, "a" * 53)])
def test_names_follow_the_release_and_fit_a_dns_label(release, service):
    objects = render(release=release)
    assert objects[f"Service/{service}"]["spec"]["ports"] == [{"name": "http", "port": 80, "targetPort": "http"}]
    assert all(len(item["metadata"]["name"]) <= 63 for item in objects.values())


@pytest.mark.parametrize("component", COMPONENTS)
def test_pods_are_restricted_and_only_the_operator_has_a_token(default, component):
    context = container(default, component)["securityContext"]
    assert context["runAsNonRoot"]
    assert context["readOnlyRootFilesystem"]
    assert context["allowPrivilegeEscalation"] is False
    assert context["capabilities"] == {"drop": ["ALL"]}
    assert context["seccompProfile"] == {"type": "RuntimeDefault"}
    spec = pod(default, component)["spec"]
    assert spec["enableServiceLinks"] is False
    assert spec.get("automountServiceAccountToken", True) == (component == "operator")


def test_the_operator_has_no_wildcard_and_cannot_list_secrets(default):
    rules = default["ClusterRole/cairn-operator"]["rules"]
    assert "*" not in json.dumps(rules)
    assert [rule["verbs"] for rule in rules if "secrets" in rule["resources"]] == [["get", "create"]]
    assert [rule["verbs"] for rule in rules if "teams" in rule["resources"]] == [["list", "watch"]]


def test_placement_and_pull_secrets_reach_every_pod():
    placement = {"nodeSelector": {"pool": "system"}, "tolerations": [{"key": "system", "operator": "Exists"}]}
    objects = render({**placement, "image": {"pullSecrets": ["login"]}})
    for component in COMPONENTS:
        assert pod(objects, component)["spec"].items() >= placement.items()
        assert pod(objects, component)["spec"]["imagePullSecrets"] == [{"name": "login"}]


def test_the_image_values_reach_the_workers():
    objects = render({"image": {"registry": "registry.example/ai", "tag": "next", "pullPolicy": "Always"}})
    assert container(objects, "operator")["image"] == "registry.example/ai/cairn-control-plane:next"
    assert set(container(objects, "operator")["args"]) >= {
        "--worker-image=registry.example/ai/cairn-ENGINE:next",
        "--control-plane-image=registry.example/ai/cairn-control-plane:next",
        "--image-pull-policy=Always",
    }


@pytest.mark.parametrize("seconds", [0, 600, 1_000_000])
def test_a_router_has_time_to_drain(seconds):
    objects = render({"router": {"drainSeconds": seconds}})
    assert f"--drain-s={seconds}" in container(objects, "router")["args"]
    assert pod(objects, "router")["spec"]["terminationGracePeriodSeconds"] == seconds + 15


def test_a_router_stays_up_through_rollouts_and_evictions(default):
    spec = default["Deployment/cairn-router"]["spec"]
    assert spec["replicas"] == 2
    assert spec["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    budget = default["PodDisruptionBudget/cairn-router"]["spec"]
    assert budget["maxUnavailable"] == 1
    assert selected(default, budget["selector"]["matchLabels"]) == ["router"]


def test_auth_is_on_until_turned_off(default):
    assert "--no-auth" not in container(default, "router")["args"]
    assert "--no-auth" in container(render({"auth": {"enabled": False}}), "router")["args"]


def test_routers_allow_no_media_origin_but_those_given(default):
    origins = ["https://images.example", "http://files.example:9000/"]
    assert "CAIRN_MEDIA_ORIGINS" not in env(default, "router")
    assert env(render({"router": {"mediaOrigins": origins}}), "router")["CAIRN_MEDIA_ORIGINS"] == ",".join(origins)


def test_a_check_is_sent_to_the_routers_service(default):
    assert "--router-url=http://cairn.serving.svc" in container(default, "operator")["args"]


def test_pods_read_the_secrets_that_the_operator_makes(default):
    arguments = set(container(default, "operator")["args"])
    assert arguments >= {"--namespace=serving", "--admin-key-secret=cairn-admin-key", "--redis-secret=cairn-redis"}
    assert env(default, "operator") == {"USER": "cairn", "CAIRN_REDIS_URL": "redis://cairn-redis:6379"}
    password = {"name": "cairn-redis", "key": "password"}
    assert env(default, "redis") == {"REDIS_PASSWORD": password}
    # In this order: a variable can refer only to earlier ones.
    assert list(env(default, "router").items()) == [
        ("CAIRN_ADMIN_KEY_FILE", "/etc/cairn/admin-key/key"),
        ("CAIRN_METRICS_KEY_FILE", "/etc/cairn/metrics-key/key"),
        ("REDIS_PASSWORD", password),
        ("CAIRN_REDIS_URL", "redis://:$(REDIS_PASSWORD)@cairn-redis:6379"),
    ]


@pytest.mark.parametrize("component", ["operator", "router"])
def test_no_one_node_or_eviction_takes_all_replicas(default, component):
    [spread] = pod(default, component)["spec"]["topologySpreadConstraints"]
    budget = default[f"PodDisruptionBudget/cairn-{component}"]["spec"]
    assert (default[f"Deployment/cairn-{component}"]["spec"]["replicas"], budget["maxUnavailable"]) == (2, 1)
    for selector in (spread["labelSelector"], budget["selector"]):
        assert selected(default, selector["matchLabels"]) == [component]


@pytest.mark.parametrize("name", ["admin", "metrics"])
def test_a_router_reads_each_key_from_a_file_that_follows_its_secret(default, name):
    file = Path(env(default, "router")[f"CAIRN_{name.upper()}_KEY_FILE"])
    [mount] = [one for one in container(default, "router")["volumeMounts"] if one["mountPath"] == str(file.parent)]
    [volume] = [one for one in pod(default, "router")["spec"]["volumes"] if one["name"] == mount["name"]]
    assert (file.name, "subPath" in mount) == ("key", False)
    assert f"--{name}-key-secret={volume['secret']['secretName']}" in container(default, "operator")["args"]


def test_redis_admits_only_the_router_and_the_operator(default):
    policy = default["NetworkPolicy/cairn-redis"]["spec"]
    assert selected(default, policy["podSelector"]["matchLabels"]) == ["redis"]
    (rule,) = policy["ingress"]
    assert [selected(default, peer["podSelector"]["matchLabels"]) for peer in rule["from"]] == [
        ["router"],
        ["operator"],
    ]


def test_the_operator_admits_only_the_routers_and_prometheus(default):
    policy = default["NetworkPolicy/cairn-operator"]["spec"]
    assert selected(default, policy["podSelector"]["matchLabels"]) == ["operator"]
    [rule] = policy["ingress"]
    routers, prometheus = rule["from"]
    assert selected(default, routers["podSelector"]["matchLabels"]) == ["router"]
    assert prometheus == {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "prometheus"}},
    }


def test_an_upgrade_leaves_the_redis_pod_alone(default, tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "cairn")
    metadata = yaml.safe_load((chart / "Chart.yaml").read_text())
    (chart / "Chart.yaml").write_text(yaml.safe_dump(metadata | {"version": "99.0.0", "appVersion": "99.0.0"}))
    upgraded = render(chart=chart)
    assert pod(upgraded, "redis") == pod(default, "redis")
    assert pod(upgraded, "router") != pod(default, "router")


@pytest.mark.parametrize(
    ("external", "url"),
    [
        ({"url": "rediss://cache:6380/2"}, "rediss://cache:6380/2"),
        ({"url": "redis+sentinel://one,two/main"}, "redis+sentinel://one,two/main"),
        ({"secretName": "cache"}, {"name": "cache", "key": "url"}),
        ({"secretName": "cache", "secretKey": "uri"}, {"name": "cache", "key": "uri"}),
    ],
)
def test_an_external_redis_replaces_the_charts(external, url):
    objects = render({"redis": {"external": external}})
    assert env(objects, "router")["CAIRN_REDIS_URL"] == env(objects, "operator")["CAIRN_REDIS_URL"] == url
    assert "cairn-redis" not in json.dumps(objects)


def test_only_the_endpoint_is_exposed_by_the_service_type():
    objects = render({"router": {"service": {"type": "NodePort", "nodePort": 30880}}})
    exposed = [item["spec"] for item in objects.values() if item["kind"] == "Service" and "type" in item["spec"]]
    assert [(spec["type"], spec["ports"]) for spec in exposed] == [
        ("NodePort", [{"name": "http", "port": 80, "targetPort": "http", "nodePort": 30880}])
    ]


def test_there_is_no_ingress_or_route_by_default(default):
    assert not {"Ingress/cairn", "HTTPRoute/cairn"} & default.keys()


def test_the_ingress_allows_silent_streams_and_large_bodies():
    nginx = "nginx.ingress.kubernetes.io/"
    values = {"enabled": True, "className": "nginx", "host": "llm.example", "tlsSecretName": "tls"}
    ingress = render({"ingress": values | {"annotations": {f"{nginx}proxy-send-timeout": "5"}}})["Ingress/cairn"]
    assert ingress["metadata"]["annotations"] == {
        f"{nginx}proxy-read-timeout": "3600",
        f"{nginx}proxy-send-timeout": "5",
        f"{nginx}proxy-body-size": "32m",
        f"{nginx}proxy-buffering": "off",
    }
    assert ingress["spec"]["ingressClassName"] == "nginx"
    assert ingress["spec"]["tls"] == [{"secretName": "tls", "hosts": ["llm.example"]}]
    (rule,) = ingress["spec"]["rules"]
    assert rule["host"] == "llm.example"
    assert [path["backend"]["service"] for path in rule["http"]["paths"]] == [
        {"name": "cairn", "port": {"name": "http"}}
    ]


def test_the_route_has_no_time_limit():
    route = render({"httpRoute": EXPOSED["httpRoute"] | {"hostnames": ["llm.example"]}})["HTTPRoute/cairn"]
    assert route["spec"] == {
        "parentRefs": [{"name": "public"}],
        "hostnames": ["llm.example"],
        "rules": [{"backendRefs": [{"name": "cairn", "port": 80}], "timeouts": {"request": "0s"}}],
    }


def test_there_is_no_monitoring_by_default(default):
    assert not [name for name in default if name.startswith(("PodMonitor/", "PrometheusRule/", "ConfigMap/"))]


def test_the_monitor_finds_the_metrics_ports_of_the_routers_and_the_operator():
    objects = render({"monitoring": {"labels": {"release": "stack"}, "monitors": {"enabled": True}}})
    monitor = objects["PodMonitor/cairn"]
    assert monitor["metadata"]["labels"]["release"] == "stack"
    selector, [endpoint] = monitor["spec"]["selector"], monitor["spec"]["podMetricsEndpoints"]
    assert endpoint["authorization"]["credentials"] == {"name": "cairn-metrics-key", "key": "key"}
    [either] = selector["matchExpressions"]
    found = [selected(objects, selector["matchLabels"] | {either["key"]: value}) for value in either["values"]]
    assert found == [["operator"], ["router"]]
    for [component] in found:
        assert {"name": endpoint["port"], "containerPort": 9090} in container(objects, component)["ports"]


@pytest.mark.parametrize("name", ["7", "m" * 33, "m" * 34, "m" * 63])
def test_a_monitor_of_workers_has_their_token_and_a_way_in(name):
    [deployment] = load_manifest(ROOT / "examples/local.yaml").deployments
    deployment = deployment.model_copy(update={"metadata": deployment.metadata.model_copy(update={"name": name})})
    secret, *_, workload = operator.render(deployment, Installation())
    worker = workload["spec"]["template"]
    objects = render({"monitoring": {"monitors": {"enabled": True, "workers": [{"namespace": "a", "name": name}]}}})
    monitor, policy = sorted(
        (one for one in objects.values() if one["metadata"].get("namespace") == "a"), key=lambda one: one["apiVersion"]
    )
    for selector in (monitor["spec"]["selector"], policy["spec"]["podSelector"]):
        assert selector["matchLabels"].items() <= worker["metadata"]["labels"].items()
    [endpoint], [rule] = monitor["spec"]["podMetricsEndpoints"], policy["spec"]["ingress"]
    assert endpoint["authorization"]["credentials"] == {"name": secret["metadata"]["name"], "key": "token"}
    assert {"name": endpoint["port"], "containerPort": rule["ports"][0]["port"]} in worker["spec"]["containers"][0][
        "ports"
    ]
    [source] = rule["from"]
    assert source["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": "monitoring"}
    assert source["podSelector"]["matchLabels"] == {"app.kubernetes.io/name": "prometheus"}


def alert_names(rules):
    return {rule["alert"] for group in rules["groups"] for rule in group["rules"]}


def test_promtool_passes_the_rendered_rules_and_a_test_of_each(tmp_path):
    rules = render({"monitoring": {"alerts": {"enabled": True}}})["PrometheusRule/cairn"]["spec"]
    (tmp_path / "alerts.yaml").write_text(yaml.safe_dump(rules))
    tests = Path(shutil.copy(Path(__file__).with_name("alert_tests.yaml"), tmp_path))
    promtool("check", "rules", tmp_path / "alerts.yaml")
    promtool("test", "rules", tests)
    checks = [check for test in yaml.safe_load(tests.read_text())["tests"] for check in test["alert_rule_test"]]
    for fires in (True, False):
        assert {check["alertname"] for check in checks if ("exp_alerts" in check) == fires} == alert_names(rules)


def test_an_alert_can_be_left_out():
    objects = render({"monitoring": {"alerts": {"enabled": True, "disabled": ["CairnTeamRefused"]}}})
    left_out = alert_names(yaml.safe_load(ALERTS.read_text())) - alert_names(objects["PrometheusRule/cairn"]["spec"])
    assert left_out == {"CairnTeamRefused"}


def test_the_dashboard_is_where_grafana_looks():
    found = render({"monitoring": {"dashboard": {"enabled": True, "namespace": "grafana"}}})[
        "ConfigMap/cairn-dashboard"
    ]
    assert (found["metadata"]["namespace"], found["metadata"]["labels"]["grafana_dashboard"]) == ("grafana", "1")
    assert json.loads(found["data"]["cairn.json"]) == json.loads(DASHBOARD.read_text())
