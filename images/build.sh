#!/bin/bash
# Builds the named images, or all but SGLang's, as REGISTRY/cairn-NAME:VERSION.
# With no Docker engine it uses the test rig's builder, which saves them for the rig's node.
. "$(dirname "$0")/../tests/rigs/cluster/common.sh"
cd "$REPOSITORY"

all=$(basename -a -s .Dockerfile images/*.Dockerfile | xargs)
for name in "$@"; do
  [ -e "images/$name.Dockerfile" ] || die "There is no image $name: choose from $all."
done

if has_docker; then
  [ $# != 0 ] || set -- ${all/sglang/}
  for name in "$@"; do docker build --file "images/$name.Dockerfile" --tag "$(image "$name")" .; done
  exit
fi

no_docker="The vLLM and SGLang images need Docker, and no Docker engine answers."
[[ ! " $* " =~ \ (vllm|sglang)\  ]] || die "$no_docker"
"$HERE/install.sh" "$RIG"
for name in ${*:-control-plane llamacpp}; do
  "$HERE/build-image.sh" "$RIG" "images/$name.Dockerfile" . "$(image "$name")"
done
[ $# != 0 ] || echo "$no_docker" >&2
