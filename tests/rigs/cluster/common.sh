# shellcheck shell=bash
# Sourced by the other scripts.
set -euo pipefail
HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
REPOSITORY=$(realpath "$HERE/../../..")
RIG=${CAIRN_TEST_RIG:-$REPOSITORY/.cache/cluster}

die() { echo "$*" >&2; exit 1; }

has_docker() { docker info >/dev/null 2>&1; }

image() { echo "${REGISTRY:-localhost}/cairn-$1:$(sed -n 's/^version = "\(.*\)"$/\1/p' "$REPOSITORY/pyproject.toml")"; }

# Sets DIR to an absolute path and puts its programs first on PATH.
use_dir() {
  DIR=$(realpath -m "$1")
  [[ $DIR =~ ^[A-Za-z0-9_./+-]+$ ]] || die "DIR goes into config files: use only letters, digits and _./+-"
  case $DIR/ in
    // | /run/* | /var/lib/* | /var/log/*) die "DIR cannot be $DIR: the rig's private mounts would hide it" ;;
  esac
  # Debian's runc before conda-forge's: it is the one that matches containerd.
  export PATH=$DIR/bin:$DIR/deb/usr/bin:$DIR/env/bin:$DIR/node-env/bin:$PATH:$DIR/kind-env/bin
}

use_installed_dir() {
  use_dir "$1"
  [ -e "$DIR/done/install_programs" ] || die "nothing is installed in $DIR: run install.sh first"
}

until_ok() {
  local deadline=$((SECONDS + 180))
  until "$@" >/dev/null 2>&1; do
    [ $SECONDS -lt $deadline ] || die "timed out: $*"
    sleep 0.3
  done
}

require_node_machine() {
  local needs="Start a Docker engine, or meet what the rig needs without one:" program
  [ "$(id -u)" = 0 ] || die "$needs root."
  grep -qsx VERSION_CODENAME=bookworm /etc/os-release || die "$needs Debian 12."
  for program in gcc ip ss pip pgrep openssl; do
    command -v $program >/dev/null || die "$needs $program on PATH."
  done
}
