"""A variant of the scripted model, with a branch for each client's way to read the file `notes`."""

import hashlib
import json
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.rigs.script import ADDED, END_THINK, branches, successors, token_ids
from tests.rigs.scripted_model import SMOLLM2, ScriptedModel, scripted_model, write
from tests.rigs.templates import vendor_templates

_OPENINGS = {
    "opencode": "<tool_call>\n<function=read>\n<parameter=filePath>\n",
    "codex": "<tool_call>\n<function=exec_command>\n<parameter=cmd>\ncat ",
    "namespaced custom": "<tool_call>\n<function=files__show>\n<parameter=input>\n",
}


@cache
def clients_model():
    name = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    path = scripted_model().path.with_name(f"clients-{name}.gguf")
    script = path.with_suffix(".json")
    if not path.exists():
        tokenizer = json.loads(Path(hf_hub_download(SMOLLM2, "tokenizer.json")).read_bytes())
        ids = token_ids(tokenizer["model"]["vocab"])
        ids |= {token: len(ids) + n for n, token in enumerate(_OPENINGS.values())}
        script.write_text(json.dumps(branches(ids) | {branch: ids[token] for branch, token in _OPENINGS.items()}))
        added = (*ADDED, *_OPENINGS.values())
        write(path.with_suffix(".partial"), tokenizer, ids, vendor_templates()["qwen3_6"], added, _successors)
        path.with_suffix(".partial").rename(path)
    return ScriptedModel(path, json.loads(script.read_text()))


def steering(wanted):
    return {"logit_bias": {str(token): -100 for branch, token in clients_model().script.items() if branch != wanted}}


def _successors(ids):
    pairs = [pair for token in _OPENINGS.values() for pair in ((END_THINK, token), (token, "notes"))]
    return successors(ids) + [(ids[a], ids[b]) for a, b in pairs]
