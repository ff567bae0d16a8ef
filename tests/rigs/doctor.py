"""Running `cairn doctor`, on models whose weights are sparse files."""

import json
import os
import re
import subprocess
from dataclasses import dataclass

import yaml

from tests.rigs.services import CAIRN

GIB = 2**30
# The shape of Llama 3.1 8B, whose KV cache takes 128 KiB a token.
DENSE = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "max_position_embeddings": 131072,
}


@dataclass
class Ran:
    status: int
    terminal: str
    report: str

    def said(self, outcome):
        """By topic. The details of a topic's findings are joined."""
        found = {}
        for topic, detail in re.findall(rf"^- {outcome} +(.+?): (.*)", self.report, re.MULTILINE):
            found[topic] = f"{found.get(topic, '')} {detail}".strip()
        return found


def doctor(folder, *flags, documents=(), **environment):
    report = folder / "cairn-doctor.md"
    report.unlink(missing_ok=True)
    if documents:
        (folder / "file.yaml").write_text(yaml.safe_dump_all(documents))
    command = [*CAIRN, "doctor", *(["file.yaml"] if documents else []), *map(str, flags)]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=os.environ | environment)
    print(ran.stdout, ran.stderr)
    assert "Traceback" not in ran.stderr
    return Ran(ran.returncode, ran.stdout + ran.stderr, report.read_text() if report.exists() else "")


def model_folder(folder, config=DENSE, **gib_by_name):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    for name, gib in gib_by_name.items():
        with (folder / f"{name}.safetensors").open("wb") as file:
            file.truncate(gib * GIB)
    return f"file://{folder}"
