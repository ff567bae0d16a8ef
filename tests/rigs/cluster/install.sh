#!/bin/bash
# Installs Kubernetes, a container runtime and two images under DIR, and nothing on the machine itself.
# `programs` stops after the control plane, kubectl and helm, and `kind` adds kind to those: neither needs root.
# Finished steps are skipped.
. "$(dirname "$0")/common.sh"
[[ $# = 1 || ($# = 2 && $2 =~ ^(programs|kind)$) ]] || { echo "usage: $0 DIR [programs|kind]" >&2; exit 2; }
use_dir "$1"
mkdir -p "$DIR" && cd "$DIR"

KUBERNETES=1.34.3

conda_install() { # PREFIX PACKAGE...
  local python=$REPOSITORY/.venv/bin/python
  "$python" -c 'import rattler' 2>/dev/null || die "$python has no py-rattler: run \`make .venv/dev\` first"
  rm -rf "$1" "$1.packages"
  "$python" "$HERE/conda_install.py" "$DIR/$1" "$DIR/$1.packages" "${@:2}"
  rm -rf "$1.packages"
}

install_programs() {
  conda_install env kubernetes-{server,node,client}==$KUBERNETES "kubernetes-helm 4.*" "etcd 3.*"
}

install_kind() {
  conda_install kind-env kubernetes-kind
}

# Apart from the others, so that a machine with Docker does not download them.
install_node_programs() {
  conda_install node-env buildah coredns
}

# Unpacked, not installed: installing would add services and could replace the machine's own packages.
unpack_debian_packages() {
  mkdir -p apt/lists/partial apt/cache/archives/partial deb bin
  local apt=(apt-get -qq -o "Dir::State::Lists=$DIR/apt/lists" -o "Dir::Cache=$DIR/apt/cache"
    -o Debug::NoLocking=1 -o APT::Sandbox::User=root)
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --reinstall --no-install-recommends \
    containerd runc containernetworking-plugins nftables netavark debootstrap
  for package in apt/cache/archives/*.deb; do dpkg-deb -x "$package" deb; done
  rm -rf apt
  ln -sf "$DIR/deb/usr/sbin/runc" bin/runc
  cat >bin/nft <<WRAPPER
#!/bin/sh
LD_LIBRARY_PATH=$DIR/deb/usr/lib/$(gcc -print-multiarch) exec $DIR/deb/usr/sbin/nft "\$@"
WRAPPER
  chmod +x bin/nft
}

# No image registry is needed: the base is made from Debian's packages.
build_base_image() {
  mkdir -p base/rootfs
  # Private namespaces, so that debootstrap's mounts cannot outlive it; in memory, because dpkg syncs a lot.
  DEBOOTSTRAP_DIR=$DIR/deb/usr/share/debootstrap unshare --mount --pid --fork --kill-child bash -ec '
    mount -t tmpfs tmpfs base/rootfs
    deb/usr/sbin/debootstrap --variant=minbase --include=python3,python3-pip,ca-certificates \
      bookworm base/rootfs
    rm -rf base/rootfs/var/cache/apt/archives/*.deb base/rootfs/var/lib/apt/lists/*_*
    rm -f base/rootfs/etc/{resolv.conf,hostname} # debootstrap copies these from the machine
    tar --one-file-system -C base/rootfs -cf base/rootfs.tar .
  ' >debootstrap.log 2>&1 || die "debootstrap failed: see $DIR/debootstrap.log"
  cat >base/Dockerfile <<'DOCKERFILE'
FROM scratch
ADD rootfs.tar /
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin PIP_BREAK_SYSTEM_PACKAGES=1
DOCKERFILE
  "$HERE/build-image.sh" "$DIR" base/Dockerfile base localhost/base:1 >/dev/null
  rm -rf base
}

# Every pod starts with this container, which only holds the pod's namespaces open.
build_pause_image() {
  mkdir -p pause
  gcc -static -Os -xc - -o pause/pause <<'C'
#include <signal.h>
#include <unistd.h>
static void quit(int signal) { _exit(0); }
int main(void) {
  signal(SIGTERM, quit);
  signal(SIGINT, quit);
  signal(SIGCHLD, SIG_IGN);
  for (;;) pause();
}
C
  printf 'FROM scratch\nCOPY pause /pause\nUSER 65535\nENTRYPOINT ["/pause"]\n' >pause/Dockerfile
  "$HERE/build-image.sh" "$DIR" pause/Dockerfile pause localhost/pause:1 >/dev/null
  rm -rf pause
}

step() {
  [ ! -e "done/$1" ] || return 0
  local start=$SECONDS
  echo "$1 in $DIR ..."
  "$1"
  mkdir -p done && touch "done/$1"
  echo "$1: $((SECONDS - start))s"
}

# Two runs at once would delete each other's half-finished steps.
exec 9>install.lock
flock 9

step install_programs
case ${2:-node} in
  kind) step install_kind ;;
  node)
    require_node_machine
    step install_node_programs
    step unpack_debian_packages
    step build_pause_image
    step build_base_image
    ;;
esac
