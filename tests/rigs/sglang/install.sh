#!/bin/bash
# Installs official SGLang for an x86 CPU, with three small models, in .cache/sglang. Finished steps are skipped.
set -euo pipefail
HERE=$(cd "$(dirname "$0")" && pwd)
ROOT=$(cd "$HERE/../../.." && pwd)
DIR=$ROOT/.cache/sglang
mkdir -p "$DIR" && cd "$DIR"

export PIP_NO_CACHE_DIR=1 UV_CACHE_DIR=$DIR/uv-cache UV_SYSTEM_CERTS=1
export HF_HOME=$DIR/hf HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_UPDATE_CHECK=1

# With pip, not uv: only pip's configuration knows where the CPU build is.
install_torch() {
  python3 -m venv venv
  venv/bin/pip install -q --no-compile --constraint "$HERE/requirements.txt" torch uv
  venv/bin/pip show torch | grep '^Version: .*+cpu' >/dev/null ||
    { echo "pip did not pick a CPU build of torch: put PyTorch's CPU index in PIP_EXTRA_INDEX_URL" >&2; exit 1; }
}

install_packages() {
  venv/bin/uv pip install -q -p venv -r "$HERE/requirements.txt"
  # Their own dependency lists would bring in CUDA.
  venv/bin/uv pip install -q -p venv --no-deps sglang==1.0.1 torchvision==0.28.0
  # SGLang imports torchvision, whose wheel is built for CUDA torch. With its operator registrations emptied it imports.
  truncate --size 0 venv/lib/python3*/site-packages/torchvision/_meta_registrations.py
  rm -rf "$UV_CACHE_DIR"
}

install_nixl() {
  venv/bin/uv pip install -q -p venv --no-cache --no-deps nixl==1.5.1 nixl-cu12==1.5.1
  # Its progress thread polls without pause, which costs each idle server a core. Let it wait 10 ms.
  sed -i 's/pthrDelay = 0$/pthrDelay = 10000/' venv/lib/python3*/site-packages/nixl_cu12/_api.py
}

# DeepSeek's build of its encoder. SGLang's, sgl-deepseek-recipe, is not on every mirror, and has the same module name.
install_deepseek_recipe() {
  venv/bin/uv pip install -q -p venv --no-cache --no-deps --target deepseek-recipe deepseek-recipe==0.2.0
}

# One at a time: for several, the client lists the repository, which not every mirror can do.
fetch_smollm2() {
  for file in config.json generation_config.json model.safetensors \
    tokenizer.json tokenizer_config.json special_tokens_map.json; do
    venv/bin/hf download --quiet --local-dir models/smollm2 HuggingFaceTB/SmolLM2-135M-Instruct "$file" >/dev/null
  done
}

make_models() { (cd "$ROOT" && "$DIR/venv/bin/python" -m tests.rigs.sglang.make_models "$DIR/models"); }

step() { # FUNCTION [FILES...]: it runs again when the files change
  local mark
  mark=done/$1$([ $# = 1 ] || cat "${@:2}" | cksum | tr ' ' -)
  [ ! -e "$mark" ] || return 0
  local start=$SECONDS
  "$1"
  mkdir -p done && touch "$mark"
  echo "$1: $((SECONDS - start))s"
}

step install_torch
step install_packages "$HERE/requirements.txt"
step install_nixl
step install_deepseek_recipe
step fetch_smollm2
step make_models "$HERE"/{make_models.py,../script.py,../scripted_weights.py}
