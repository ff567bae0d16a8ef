"""When the chart gives its Redis a claim."""

import yaml

from tests.rigs.kube import CHART, run

DEFAULT_CLASS = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": "standard", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
    "provisioner": "example.com/disks",
}


def has_claim(namespace, *flags):
    command = "helm", "template", "cairn", CHART, "--namespace", namespace.name, "--dry-run=server", "--take-ownership"
    objects = filter(None, yaml.safe_load_all(run(*command, *flags)))
    return any(one["kind"] == "PersistentVolumeClaim" for one in objects)


def test_only_a_new_installation_takes_the_default_storage_class_by_itself(api_server, team):
    assert not has_claim(team)
    team.apply(DEFAULT_CLASS)
    try:
        assert (has_claim(team), has_claim(team, "--set=redis.persistence.enabled=false")) == (True, False)
        assert (has_claim(api_server), has_claim(api_server, "--set=redis.persistence.enabled=true")) == (False, True)
    finally:
        team.kubectl("delete", "storageclass", "standard")
