#!/usr/bin/env bash
# The cross-compiler that shows the CPU source builds for Arm, and what the C++ example needs.
set -euo pipefail

packages=(g++-aarch64-linux-gnu cmake make nlohmann-json3-dev)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
fi
