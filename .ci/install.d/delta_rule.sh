#!/bin/bash
# Installs what tests/delta_rule needs: its client, and the Tritons of the oldest and the newest
# torch. Each gets a folder of its own, where torch does not find it. test_gpu_targets.py knows them.
set -euo pipefail

python -m pip install -q transformers==5.17.0

folder="${XDG_CACHE_HOME:-$HOME/.cache}/kernelgen-ci"
mkdir -p "$folder"
scratch=$(mktemp -d -p "$folder")
trap 'rm -rf "$scratch"' EXIT
for version in 3.6.0 3.8.0; do
  if [ ! -d "$folder/triton-$version" ]; then
    python -m pip install -q --no-deps --target "$scratch/triton" "triton==$version"
    mv "$scratch/triton" "$folder/triton-$version"
  fi
done
