"""The API server and `cairn render` agree on what a ModelDeployment is."""

import json

import pytest
import yaml
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings

from cairn_cli.main import cairn
from tests.rigs.kube import Namespace, Refused, model_deployment, resource, run
from tests.rigs.services import ROOT
from tests.rigs.specs import BAD_SPECS, EVERY_FIELD, doubtful_specs

pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("api_server")]

DEFAULT = Namespace("default")


def render(folder, document):
    (folder / "m.yaml").write_text(json.dumps(document))
    return CliRunner().invoke(cairn, ["render", str(folder / "m.yaml")], catch_exceptions=False)


def refusal(document):
    try:
        DEFAULT.kubectl("create", "--filename=-", "--dry-run=server", given=json.dumps(document))
    except Refused as error:
        return str(error)
    return None


@pytest.mark.parametrize(("spec", "field", "advice"), BAD_SPECS)
def test_both_refuse_a_bad_resource_and_name_the_field(tmp_path, spec, field, advice):
    document = model_deployment("m", **spec)
    rendered = render(tmp_path, document)
    assert rendered.exit_code == 1
    for message in (rendered.output, refusal(document)):
        assert all(part in message for part in field.split("."))
        assert advice in message


@pytest.mark.parametrize("name", ["a.b", "x" * 64, "Flash"])
def test_both_refuse_a_bad_name(tmp_path, name):
    assert "metadata.name" in render(tmp_path, model_deployment(name)).output
    assert "metadata.name" in refusal(model_deployment(name))


@given(doubtful_specs)
@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_they_agree_on_any_resource(tmp_path, spec):
    document = model_deployment("m", **spec)
    rendered, refused = render(tmp_path, document), refusal(document)
    assert bool(rendered.exit_code) == bool(refused), (rendered.output, refused)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_an_example_and_all_that_it_renders_are_accepted(example):
    DEFAULT.kubectl("apply", "--filename", str(example), "--dry-run=server")
    rendered = CliRunner().invoke(cairn, ["render", str(example)]).output
    created = DEFAULT.kubectl("apply", "--filename=-", "--dry-run=server", given=rendered)
    assert len(created.splitlines()) == len(list(yaml.safe_load_all(rendered))) >= 4


@pytest.mark.parametrize("name", ["m", "7b", "x" * 63])
def test_every_field_and_any_name_give_pods_that_the_restricted_level_admits(tmp_path, team, name):
    rendered = render(tmp_path, model_deployment(name, **EVERY_FIELD)).output
    team.kubectl("apply", "--filename=-", "--dry-run=server", "--warnings-as-errors", given=rendered)
    [pool] = [one for one in yaml.safe_load_all(rendered) if one["kind"] == "StatefulSet"]
    # The longest label that the StatefulSet's controller adds.
    labels = {"controller-revision-hash": pool["metadata"]["name"] + "-0123456789"}
    team.apply(resource("ConfigMap", "probe") | {"metadata": {"name": "probe", "labels": labels}})


def test_the_server_s_defaults_and_metadata_change_nothing_that_is_rendered(tmp_path, team):
    document = model_deployment("m", **EVERY_FIELD)
    document["metadata"]["namespace"] = team.name
    team.apply(document)
    assert render(tmp_path, team.get("mdep", "m")).output == render(tmp_path, document).output


def test_pools_may_have_the_same_kv_flags_however_they_spell_them(tmp_path):
    pools = {"prefill": {"args": ["--block_size", "64", "--seed=1"]}, "decode": {"args": ["--block-size=64"]}}
    document = model_deployment("m", engine={"prefixMatchUnit": 32, "args": ["--block-size=48"]}, **pools)
    assert (render(tmp_path, document).exit_code, refusal(document)) == (0, None)


def test_explain_has_descriptions():
    assert "stop together" in run("kubectl", "explain", "mdep.spec.decode.nodes")
