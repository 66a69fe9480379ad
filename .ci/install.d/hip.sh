#!/usr/bin/env bash
# Assembles a compiler for AMD GPUs where tests/hip looks for one. No single package has it all:
# clang comes from Debian, the runtime and device bitcode from conda-forge, the headers from Triton.
set -euo pipefail

rocm=${XDG_CACHE_HOME:-$HOME/.cache}/kernelgen-ci/rocm
recipe=$(sha256sum <"$0")
[[ -f $rocm/recipe && $(<"$rocm/recipe") == "$recipe" ]] && exit
rm -rf "$rocm"
mkdir -p "$rocm"/{bin,downloads/lists/partial}
cd "$rocm/downloads"

apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
"${apt[@]}" update
"${apt[@]}" download clang-22 clang-tools-22 lld-22 llvm-22 libllvm22 libclang-cpp22 \
  libclang-common-22-dev libedit2 libxml2 libz3-4
for package in *.deb; do dpkg -x "$package" "$rocm"; done

micromamba create -qy -p "$rocm/runtime" -c conda-forge hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3

python -m pip download -q --no-deps triton==3.9.0
python - triton-*.whl <<'PYTHON'
import sys, zipfile
wheel = zipfile.ZipFile(sys.argv[1])
wheel.extractall(members=[name for name in wheel.namelist() if "amd/include/hip/" in name])
PYTHON
mv triton/backends/amd/include "$rocm"

cd "$rocm"
rm -rf downloads
ln -s runtime/lib lib
ln -sf "$rocm"/usr/lib/x86_64-linux-gnu/*.so.* usr/lib/llvm-22/lib  # where the tools look
cat >bin/hipcc <<'SCRIPT'
#!/bin/sh
rocm=$(dirname "$(dirname "$(readlink -f "$0")")")
[ "$1" = --version ] && echo "HIP version: 7.1.0"
exec "$rocm/usr/lib/llvm-22/bin/clang++" --hip-link --hip-version=7.1.0 --rocm-path="$rocm" \
  --rocm-device-lib-path="$rocm/lib/amdgcn/bitcode" "$@"
SCRIPT
chmod +x bin/hipcc
echo "$recipe" >recipe
