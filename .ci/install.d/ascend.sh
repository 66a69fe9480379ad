#!/bin/bash
# Installs what tests/ascend needs. Triton-Ascend takes the name `triton`, so it gets a folder of
# its own, where torch does not find it. tests/ascend/toolkit.py knows these paths.
set -euo pipefail

folder="${XDG_CACHE_HOME:-$HOME/.cache}/kernelgen-ci"
triton="$folder/triton-ascend-3.6.0.post4"
headers="$folder/acl-headers-2.15.0.post1"
mkdir -p "$folder"
scratch=$(mktemp -d -p "$folder")
trap 'rm -rf "$scratch"' EXIT

if [ ! -d "$triton" ]; then
  python -m pip install -q --no-deps --target "$scratch/triton" triton-ascend==3.6.0.post4 \
    attrs decorator psutil pybind11 pyelftools pyyaml
  mv "$scratch/triton" "$triton"
fi

# Only torch_npu's wheel has the runtime's real headers. Their licence keeps them out of the tree.
if [ ! -d "$headers" ]; then
  python -m pip download -q --no-deps -d "$scratch" torch-npu==2.15.0.post1
  python -m zipfile -e "$scratch"/torch_npu-*.whl "$scratch/wheel"
  mv "$scratch/wheel/torch_npu/include/third_party/acl/inc" "$headers"
fi
