#!/bin/bash
# release.sh REGISTRY FOLDER [IMAGE...]: builds the wheel and the chart into FOLDER, and the named images, or all.
# The chart's default registry is REGISTRY. Nothing is pushed.
. "$(dirname "$0")/../tests/rigs/cluster/common.sh"
cd "$REPOSITORY"
export REGISTRY=$1
folder=$2
shift 2

[[ $REGISTRY =~ ^[A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]+)?(/[a-z0-9][a-z0-9._-]*)*$ ]] ||
  die "Name the registry as HOST[:PORT][/PATH], as in: make release REGISTRY=registry.example.com/ai"
command -v helm >/dev/null || die "A release needs helm on PATH."
has_docker || die "A release needs Docker, and no Docker engine answers."

[ $# != 0 ] || set -- $(basename -a -s .Dockerfile images/*.Dockerfile)
images/build.sh "$@"
"$PYTHON" -m build --wheel --outdir "$folder"

chart=$(mktemp -d)
trap 'rm -rf "$chart"' EXIT
cp -r charts/cairn/. "$chart"
sed -i "s|^  registry: localhost$|  registry: \"$REGISTRY\"|" "$chart/values.yaml"
helm package "$chart" --destination "$folder"

echo "The wheel and the chart are in $folder. Push the images:"
for name in "$@"; do echo "  docker push $(image "$name")"; done
