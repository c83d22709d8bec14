#!/bin/bash
# index-modules.sh DIRECTORY: writes modprobe's index for a kernel in the cache.
set -euo pipefail

tools=$("$(dirname "$0")/fetch.sh" tools)
release=$(cat "$1/release")
# Empty objects put our modules in the index; the rig lays the real ones over them.
updates=$1/lib/modules/$release/updates
mkdir -p "$updates"
as -o "$updates/nvidia.ko" /dev/null
as -o "$updates/peerlane.ko" /dev/null
LD_LIBRARY_PATH=$tools/usr/lib/x86_64-linux-gnu exec -a depmod "$tools/bin/kmod" -b "$1" "$release"
