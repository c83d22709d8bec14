#!/bin/bash
# undrained.sh KERNEL: shows that TestNoDMAReachesNextOwner can fail. It builds a copy of the module that
# gives GPU memory back before its pages are idle, and passes only if the test finds a late DMA.
set -euo pipefail
unset MAKEFLAGS MAKELEVEL
cd "$(dirname "$0")/../../.."

kernel=$(scripts/fetch.sh "kernel-$1")
work=$PWD/build/undrained
rm -rf "$work" && mkdir -p "$work"
cp kmod/*.[ch] kmod/Kbuild "$work"
sed -i 's/^\tif (!pl_windows_idle(pin)) {$/\tif (pin->handle)\n\t\tpin->provider->unpin(pin->handle);\n\tpin->handle = NULL;\n&/' "$work/pin.c"
PATH=$kernel/usr/bin:$PATH make -s -j2 -C "$kernel/headers" M="$work" CONFIG_DEBUG_INFO_BTF_MODULES= modules
go test -c -vet=off -tags e2e -o "$work/test" ./tests/e2e/module

# shellcheck disable=SC2016
build/rig --kernel "$1" -- sh -c 'rmmod peerlane && insmod "$0/peerlane.ko" && ! "$0/test" -test.run "^TestNoDMAReachesNextOwner$"' "$work" | tee "$work/log"
grep -q 'the GPU holds the wrong bytes' "$work/log"
echo "Without the drain, a late DMA changed the next owner's memory, and the test saw it."
