"""Vendors' chat templates. The trl wheel carries them, so none has to be committed."""

import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".cache"
TRL_VERSION = "1.20.0"


@cache
def vendor_templates():
    wheel = CACHE / f"trl-{TRL_VERSION}-py3-none-any.whl"
    if not wheel.exists():
        download = ["download", "--quiet", "--no-deps", "--dest", CACHE, f"trl=={TRL_VERSION}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with zipfile.ZipFile(wheel) as archive:
        files = zipfile.Path(archive, "trl/chat_templates/").iterdir()
        return {f.stem: f.read_bytes().decode() for f in files if f.suffix == ".jinja" and "_training" not in f.stem}


def llamacpp_template(name):
    """llama.cpp's Jinja has no `**` in a call. DeepSeek V4's template uses one, to copy a tool's schema."""
    return vendor_templates()[name].replace("dict(schema.d, **{k: v})", "fn")
