#!/usr/bin/env bash
# The tests of virtual tables start real servers on loopback: Debian's Redis, and conda-forge's
# Valkey and newer Redis, each in the folder where tests/virtual/rig.py looks for it.
set -euo pipefail

if ! command -v redis-server >/dev/null; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y redis-server >/dev/null
fi

install_server() {
    local folder=${XDG_CACHE_HOME:-$HOME/.cache}/kernelgen-ci/$1 program=$2 version=$3
    if [[ $("$folder/bin/$program" --version 2>/dev/null) != *"v=$version "* ]]; then
        rm -rf "$folder"
        micromamba create -qy -p "$folder" -c conda-forge "$program=$version"
    fi
}

install_server valkey valkey-server 9.1.0
install_server redis8 redis-server 8.8.0
