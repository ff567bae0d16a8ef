"""A real Prometheus, from conda-forge. That package lacks promtool, which comes from PATH or else from Debian's."""

import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import requests
import yaml
from filelock import FileLock
from prometheus_client.parser import text_string_to_metric_families

from cairn_cli.processes import free_ports
from tests.rigs.services import ROOT, eventually, service

VERSION = "2.34.0"
ALERTS = ROOT / "charts/cairn/files/alerts.yaml"
DASHBOARD = ROOT / "charts/cairn/files/dashboard.json"


def _installed(name, install):
    """`install` is given the folder to fill, and one for its downloads."""
    prefix = ROOT / ".cache" / name
    prefix.parent.mkdir(exist_ok=True)
    with FileLock(f"{prefix}.lock"), tempfile.TemporaryDirectory() as downloads:
        if not (prefix / "installed").exists():
            install(prefix, Path(downloads))
            (prefix / "installed").touch()
    return prefix


def _install_prometheus(prefix, downloads):
    installer = ROOT / "tests/rigs/cluster/conda_install.py"
    subprocess.run([sys.executable, installer, prefix, downloads, f"prometheus=={VERSION}"], check=True)


def _unpack_promtool(prefix, downloads):
    """With package lists of its own, so that it needs no root and changes nothing on the machine."""
    assert shutil.which("apt-get"), "Put promtool on PATH."
    (downloads / "lists/partial").mkdir(parents=True)
    settings = [f"Dir::State::Lists={downloads}/lists", f"Dir::Cache={downloads}", "APT::Sandbox::User=root"]
    apt = ["apt-get", "-qq", *(f"--option={setting}" for setting in settings)]
    subprocess.run([*apt, "update"], check=True)
    # From Debian 13, it has a package of its own.
    if subprocess.run([*apt, "download", "promtool"], cwd=downloads, capture_output=True).returncode:
        subprocess.run([*apt, "download", "prometheus"], cwd=downloads, check=True)
    [package] = downloads.glob("*.deb")
    subprocess.run(["dpkg-deb", "--extract", package, downloads / "unpacked"], check=True)
    prefix.mkdir(exist_ok=True)
    shutil.move(downloads / "unpacked/usr/bin/promtool", prefix / "promtool")


def promtool(*arguments):
    program = shutil.which("promtool") or _installed("promtool", _unpack_promtool) / "promtool"
    ran = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def job(name, url, token=None, **labels):
    target = {"targets": [url.removeprefix("http://")], "labels": labels}
    return {"job_name": name, "static_configs": [target]} | ({"authorization": {"credentials": token}} if token else {})


class Prometheus:
    def __init__(self, url):
        self.url, self._at = url, None

    def get(self, path, **parameters):
        answer = requests.get(f"{self.url}/api/v1/{path}", params=parameters)
        assert answer.ok, (parameters, answer.text)
        return answer.json()["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query, time=self._at)["result"]]

    def freeze(self):
        """Answer from now on as of a coming moment with all targets up. On a busy machine, some scrapes time out."""

        def all_up():
            self._at = time.time() + 1
            time.sleep(3)
            return set(self.values("up")) == {1}

        eventually(all_up)


@contextmanager
def prometheus(jobs):
    """It scrapes every second, and evaluates the chart's alerts."""
    every = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "prometheus.yaml")
        config.write_text(yaml.safe_dump({"global": every, "rule_files": [str(ALERTS)], "scrape_configs": jobs}))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data"]
        program = _installed(f"prometheus-{VERSION}", _install_prometheus) / "bin/prometheus"
        command = [program, *flags, f"--web.listen-address=127.0.0.1:{port}"]
        with service(command, port, folder) as server:
            yield Prometheus(server.wait_for("/-/ready").url)


def page(url, token=""):
    """One /metrics page, with no Prometheus: a function from a name and some labels to the values that match."""
    answer = requests.get(f"{url}/metrics", headers={"Authorization": f"Bearer {token}"})
    assert answer.ok, answer.text
    samples = [sample for family in text_string_to_metric_families(answer.text) for sample in family.samples]
    return lambda metric, **labels: [
        s.value for s in samples if s.name == metric and labels.items() <= s.labels.items()
    ]
