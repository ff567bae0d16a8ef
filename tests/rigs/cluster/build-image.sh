#!/bin/bash
# Builds an image with no daemon and no registry, and saves it in DIR/images for node.sh.
# The Dockerfile starts with `ARG BASE` and `FROM ${BASE}`; BASE is set to the rig's Debian image.
# Run it outside `node.sh exec`: RUN steps use this machine's network.
. "$(dirname "$0")/common.sh"
[ $# = 4 ] || { echo "usage: $0 DIR DOCKERFILE CONTEXT TAG" >&2; exit 2; }
use_installed_dir "$1"
DOCKERFILE=$(realpath -e "$2") CONTEXT=$(realpath -e "$3") TAG=$4
# For any other name, buildah and the kubelet would each fill in a different registry or version.
[[ $TAG =~ ^(localhost|[^/]*[.:][^/]*)/.+:.+$ ]] || die "$TAG must look like HOST/NAME:VERSION, as in localhost/app:1"
ARCHIVE=$DIR/images/${TAG//[\/:]/_}.tar

# Sets PIP_VOLUMES, which show RUN steps the machine's pip settings and the local files that these name.
# Mounts leave nothing in the image; the files go under /run/pip, so that they hide nothing of it either.
share_pip_settings() {
  local settings path
  # pip lists the environment's settings first, and they win.
  settings=$(pip config list | sed -nE 's/\\n/ /g; s/^(:env:|global)\.([^=]+)=.(.*).$/\2 = \3/p' | sort -su -k1,1)
  printf '[global]\n%s\n' "$settings" | sed -E 's#( |file://)/#\1/run/pip/#g' >/run/pip.conf
  PIP_VOLUMES=(--volume /run/pip.conf:/etc/pip.conf:ro)
  # A local index links to files beside its `simple` folder.
  for path in $(grep -oP '( |file://)\K/\S+' <<<"$settings" | sed 's#/simple/*$##' | sort -u); do
    [ ! -e "$path" ] || PIP_VOLUMES+=(--volume "$path:/run/pip$path:ro")
  done
}

build() {
  # buildah's caches and locks stay off the machine.
  mount -t tmpfs tmpfs /var/lib
  mount -t tmpfs tmpfs /run
  mkdir -p "$DIR"/images "$DIR"/buildah/{store,scratch,networks}
  export TMPDIR=$DIR/buildah/scratch BUILDAH_ISOLATION=chroot CONTAINERS_CONF=/run/containers.conf
  # buildah insists on finding netavark, although a chroot build never sets up a network.
  cat >"$CONTAINERS_CONF" <<CONF
[engine]
helper_binaries_dir = ["$DIR/deb/usr/lib/podman"]
[network]
network_config_dir = "$DIR/buildah/networks"
CONF
  local buildah=(buildah --root "$DIR/buildah/store" --runroot /run/buildah --storage-driver overlay)
  local policy=(--signature-policy "$DIR/node-env/etc/containers/policy.json")
  local certs=/etc/ssl/certs/ca-certificates.crt
  share_pip_settings
  # Our own limits: buildah's defaults are higher, and root may not be allowed to raise them.
  # The machine's certificates, for RUN steps only, so that they trust what the machine trusts.
  "${buildah[@]}" build "${policy[@]}" --pull=never --layers \
    --ulimit "nofile=$(ulimit -Hn):$(ulimit -Hn)" --ulimit "nproc=$(ulimit -Hu):$(ulimit -Hu)" \
    --volume "$certs:$certs:ro" "${PIP_VOLUMES[@]}" \
    --build-arg BASE=localhost/base:1 --iidfile /run/image-id -f "$DOCKERFILE" -t "$TAG" "$CONTEXT"
  if [ -e "$ARCHIVE" ] && cmp -s /run/image-id "$ARCHIVE.id"; then return; fi
  rm -f "$ARCHIVE.part"
  "${buildah[@]}" push "${policy[@]}" -q "$TAG" "docker-archive:$ARCHIVE.part:$TAG"
  mv "$ARCHIVE.part" "$ARCHIVE"
  cp /run/image-id "$ARCHIVE.id"
}

# The script runs itself again as PID 1 of new namespaces, so its mounts end with it.
if [ $$ = 1 ] && [ -n "${RIG_PRIVATE_MOUNTS:-}" ]; then
  build
  exit
fi
# buildah's own locks are in each build's private /run.
exec 9>"$DIR/build.lock"
flock 9
RIG_PRIVATE_MOUNTS=1 unshare --mount --pid --fork --kill-child --mount-proc "$HERE/build-image.sh" "$@"

if "$HERE/node.sh" "$DIR" exec true 2>/dev/null; then
  "$HERE/node.sh" "$DIR" exec ctr -n k8s.io images import "$ARCHIVE"
fi
echo "built $TAG in ${SECONDS}s"
