"""`make release`, with a `docker` that only notes what it is asked to build."""

import os
import subprocess

import pytest

from tests.chart.test_chart import ROOT, container, render


@pytest.fixture
def release(tmp_path):
    docker = tmp_path / "docker"
    docker.write_text(f'#!/bin/sh\n[ "$1" = info ] || echo "$5" >> {tmp_path}/built\n')
    docker.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MAKEFLAGS": ""}
    environment = {name: value for name, value in os.environ.items() if name != "REGISTRY"} | environment
    command = ["make", "--old-file=.venv/dev", "release", f"DIST={tmp_path}/dist"]
    return lambda *words: subprocess.run([*command, *words], cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_packaged_chart_runs_the_images_that_were_built(release, tmp_path):
    result = release("REGISTRY=registry.example:5000/ai")
    assert result.returncode == 0, result.stderr
    [chart], [wheel] = (list(tmp_path.glob(f"dist/*.{kind}")) for kind in ("tgz", "whl"))
    version = wheel.name.split("-")[1]
    names = ("control-plane", "llamacpp", "sglang", "vllm")
    images = [f"registry.example:5000/ai/cairn-{name}:{version}" for name in names]
    assert (tmp_path / "built").read_text().split() == images
    assert container(render(chart=chart), "router")["image"] == images[0]


@pytest.mark.parametrize("words", [[], ["REGISTRY=https://registry.example"]])
def test_a_release_needs_a_registry(release, tmp_path, words):
    result = release(*words)
    assert (result.returncode, "Name the registry" in result.stderr) == (2, True)
    assert not (tmp_path / "built").exists()
