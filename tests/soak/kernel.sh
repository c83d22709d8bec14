#!/bin/bash
# kernel.sh: builds the kernel that kernel.config describes, unless the cache has it, and prints its
# directory, which is laid out like those of the kernels that fetch.sh unpacks.
set -euo pipefail
umask 022
export LC_ALL=C
unset MAKEFLAGS MAKELEVEL
cd "$(dirname "$0")/../.."

wanted=$PWD/tests/soak/kernel.config
source=$(scripts/fetch.sh linux-source)
dir=${source%/*}/kernel-soak.1
options() { grep ^CONFIG_ "$wanted"; }
kbuild() { make -s -C "$source" O="$dir/headers" "$@"; }

build() {
	local lost release
	rm -f "$dir/options"
	scripts/setup.sh packages bc:bc bison:bison flex:flex
	# This file serves only TCP, and in later 6.12 releases does not link without it.
	sed -i 's/ request_sock\.o//' "$source/net/core/Makefile"
	kbuild KCONFIG_ALLCONFIG="$wanted" allnoconfig
	if lost=$(options | grep -vxFf "$dir/headers/.config"); then
		printf 'soak: the kernel configuration lost these options:\n%s\n' "$lost"
		exit 1
	fi
	echo "soak: building a kernel in $dir"
	kbuild -j"$(nproc)" vmlinux modules
	release=$(cat "$dir/headers/include/config/kernel.release")
	mkdir -p "$dir/usr/lib/modules/$release"
	ln -sfn usr/lib "$dir/lib"
	cp "$dir"/headers/modules.{builtin,builtin.modinfo,order} "$dir/lib/modules/$release"
	ln -sf headers/vmlinux "$dir/vmlinux"
	echo "$release" >"$dir/release"
	scripts/index-modules.sh "$dir"
	options >"$dir/options"
}

mkdir -p "$dir"
exec 9>"$dir/lock"
flock 9
if ! options | cmp -s - "$dir/options"; then build >&2; fi
echo "$dir"
