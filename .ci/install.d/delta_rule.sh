#!/bin/bash
# Installs what tests/delta_rule needs: its client, and a Triton that compiles for GPUs. The latter
# gets a folder of its own, where torch does not find it. test_gpu_targets.py knows the path.
set -euo pipefail

python -m pip install -q transformers==5.17.0

triton="${XDG_CACHE_HOME:-$HOME/.cache}/kernelgen-ci/triton-3.6.0"
if [ ! -d "$triton" ]; then
  mkdir -p "$(dirname "$triton")"
  scratch=$(mktemp -d "$triton.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  python -m pip install -q --no-deps --target "$scratch/triton" triton==3.6.0
  mv "$scratch/triton" "$triton"
fi
