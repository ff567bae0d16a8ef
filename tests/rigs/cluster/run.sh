#!/bin/bash
# Runs a command against a one-node cluster that has Cairn's images: kind where a Docker engine answers, and
# otherwise the rig's node. KEEP_CLUSTER=1 reuses a cluster that is up, and leaves it up.
. "$(dirname "$0")/common.sh"
[ $# -ge 1 ] || { echo "usage: $0 COMMAND..." >&2; exit 2; }
use_dir "$RIG"

KEEP=${KEEP_CLUSTER:-0}
VOLUMES=$DIR/volumes
RAY_DOCKERFILE=$HERE/ray.Dockerfile RAY_IMAGE=localhost/cairn-ray-stand-in:test
KIND_CLUSTER=cairn-test

# Bash runs a trap only between commands, or in `wait`. The process group lets a signal reach all that COMMAND starts.
interruptibly() {
  local status=0
  setsid env --default-signal=INT "$@" <&0 8>&- &
  GROUP=$!
  wait $GROUP || status=$?
  GROUP=
  return $status
}

stop() { # SIGNAL STATUS
  trap '' INT TERM HUP
  if [ -n "${GROUP:-}" ]; then
    local deadline=$((SECONDS + 10))
    kill "-$1" -- "-$GROUP" || true
    while [ $SECONDS -lt $deadline ] && pgrep --pgroup "$GROUP" --runstates D,R,S,T >/dev/null; do sleep 0.2; done
    kill -KILL -- "-$GROUP" || true
  fi 2>/dev/null
  exit "$2"
}

kind_build() {
  interruptibly "$HERE/install.sh" "$DIR" kind
  [ ! -e "$RAY_DOCKERFILE" ] || interruptibly docker build --file "$RAY_DOCKERFILE" --tag $RAY_IMAGE "$REPOSITORY"
}

kind_is_up() { grep -qx $KIND_CLUSTER <<<"$(kind get clusters)"; }

kind_up() {
  cat >"$DIR/kind.yaml" <<YAML
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
  - role: control-plane
    extraMounts:
      - {hostPath: $REPOSITORY, containerPath: $REPOSITORY, readOnly: true}
      - {hostPath: $VOLUMES, containerPath: $VOLUMES}
    extraPortMappings:
      - {containerPort: $CAIRN_TEST_NODE_PORT, hostPort: $CAIRN_TEST_NODE_PORT, listenAddress: 127.0.0.1}
YAML
  interruptibly kind create cluster --name $KIND_CLUSTER --config "$DIR/kind.yaml" --wait 180s
}

kind_run() {
  interruptibly kind load docker-image --name $KIND_CLUSTER "$(image control-plane)" "$(image llamacpp)"
  [ ! -e "$RAY_DOCKERFILE" ] || interruptibly kind load docker-image --name $KIND_CLUSTER $RAY_IMAGE
  interruptibly "$@"
}

kind_down() {
  # What pods wrote belongs to their user, so only the node's root can delete it.
  docker exec $KIND_CLUSTER-control-plane find "$VOLUMES" -mindepth 1 -delete 2>/dev/null || true
  kind delete cluster --name $KIND_CLUSTER
}

node_build() {
  local redis
  redis=$(sed -n '/^redis:/,/^[a-z]/s/^  image: //p' "$REPOSITORY/charts/cairn/values.yaml")
  interruptibly "$HERE/build-image.sh" "$DIR" "$HERE/redis.Dockerfile" "$REPOSITORY" "$redis"
  [ ! -e "$RAY_DOCKERFILE" ] || interruptibly "$HERE/build-image.sh" "$DIR" "$RAY_DOCKERFILE" "$REPOSITORY" $RAY_IMAGE
}

node_is_up() { "$HERE/node.sh" "$DIR" exec test -e "$DIR/state/node/ready" 2>/dev/null; }

node_up() {
  interruptibly "$HERE/node.sh" "$DIR" up && return
  tail -n 10 "$DIR"/state/node/*.log >&2 || true
  return 1
}

node_run() { interruptibly "$HERE/node.sh" "$DIR" exec "$@"; }

node_down() { "$HERE/node.sh" "$DIR" down; }

tear_down() {
  trap '' INT TERM HUP
  "${CLUSTER}_down"
  rm -rf --one-file-system "$VOLUMES"
}

if has_docker; then
  CLUSTER=kind
  export KUBECONFIG=$DIR/kind.kubeconfig CAIRN_TEST_NODE_PORT=${CAIRN_TEST_NODE_PORT:-30880}
else
  CLUSTER=node
  unset CAIRN_TEST_NODE_PORT
fi
trap 'stop HUP 129' HUP
trap 'stop INT 130' INT
trap 'stop TERM 143' TERM

# A second run would replace the first one's images, or delete its cluster.
mkdir -p "$DIR"
exec 8>"$DIR/run.lock"
flock --nonblock 8 || die "Another run is using the cluster in $DIR: wait for it to end."

# The chart's default, whatever the caller pushes to.
export REGISTRY=localhost
interruptibly "$REPOSITORY/images/build.sh" control-plane llamacpp >&2
"${CLUSTER}_build" >&2

[ "$KEEP" = 1 ] || trap tear_down EXIT
if [ "$KEEP" != 1 ] || ! "${CLUSTER}_is_up"; then
  "${CLUSTER}_down" # whatever a kept or killed run left
  mkdir -p "$VOLUMES"
  "${CLUSTER}_up" >&2
fi

CAIRN_TEST_VOLUMES=$(mktemp -d "$VOLUMES/run-XXXXXX")
chmod 755 "$CAIRN_TEST_VOLUMES"
export CAIRN_TEST_VOLUMES
"${CLUSTER}_run" "$@"
