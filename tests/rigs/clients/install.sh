#!/bin/bash
# Installs pinned opencode, pi and Codex under .cache/clients (Linux with glibc). Safe to run again.
set -euo pipefail
REPOSITORY=$(realpath "$(dirname "$0")/../../..")
mkdir -p "$REPOSITORY/.cache/clients/bin"
cd "$REPOSITORY/.cache/clients"
export PATH=$PWD/node-env/bin:$PATH

exec 9>install.lock
flock 9

if ! command -v npm >/dev/null || ! node -e 'process.exit(parseInt(process.versions.node) < 20 ? 1 : 0)'; then
  rm -rf node-env
  "$REPOSITORY/.venv/bin/python" "$REPOSITORY/tests/rigs/cluster/conda_install.py" \
    "$PWD/node-env" "$PWD/node-env.packages" "nodejs 22.*"
  rm -rf node-env.packages
  hash -r
fi
ln -sf "$(node -p process.execPath)" bin/node

# opencode-ai only wraps this package, which holds the program itself.
OPENCODE=opencode-linux-$(node -p process.arch)
PACKAGES=("$OPENCODE@1.19.5" @mariozechner/pi-coding-agent@0.73.1 @openai/codex@0.177.3)
[ "$(cat installed 2>/dev/null)" != "${PACKAGES[*]}" ] || exit 0

npm install --prefix "$PWD" --save-exact --ignore-scripts --no-audit --no-fund --no-update-notifier \
  --loglevel=error "${PACKAGES[@]}" >&2

# opencode downloads ripgrep unless one is on PATH; Codex ships one.
ln -sfr "node_modules/$OPENCODE/bin/opencode" node_modules/.bin/{pi,codex} \
  node_modules/@openai/codex-linux-*/vendor/*/codex-path/rg bin/
for program in opencode pi codex rg; do
  [ -x "bin/$program" ] || { echo "$program did not install" >&2; exit 1; }
done
echo "${PACKAGES[*]}" >installed
