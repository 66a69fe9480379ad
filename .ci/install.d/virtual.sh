#!/usr/bin/env bash
# The tests of virtual tables start a real redis-server on loopback.
set -euo pipefail

if ! command -v redis-server >/dev/null; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y redis-server >/dev/null
fi
