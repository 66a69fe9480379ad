#!/usr/bin/env bash
# The cross-compiler that shows the CPU source builds for Arm.
set -euo pipefail

if ! command -v aarch64-linux-gnu-g++ >/dev/null; then
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends g++-aarch64-linux-gnu >/dev/null
fi
