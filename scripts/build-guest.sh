#!/bin/bash
# build-guest.sh 6.1|6.12|7|soak: builds the modules and the stand-in libraries for the rig, if their
# source changed, and prints the directory that holds them.
set -euo pipefail
export LC_ALL=C
unset MAKEFLAGS MAKELEVEL
cd "$(dirname "$0")/.."

kernel=$(scripts/fetch.sh "kernel-$1")
# A kernel may bring its own compiler.
kernel_path=$kernel/usr/bin:$PATH
out=$PWD/build/guest/$1
mkdir -p "$out"
exec 9>"$out/lock"
flock 9

sources() { find kmod tests/standin -type f \( -name '*.[ch]' -o -name '*.map' -o -name Kbuild -o -name Makefile -o -name '*.sh' \) ! -name '*.mod.c' -print0 | sort -z; }
quietly() { "$@" >"$out/log" 2>&1 || { cat "$out/log" >&2 && exit 1; }; }

stamp=$({ cat "$kernel/release" "$kernel/headers/.config" "scripts/${0##*/}" && sources | xargs -0 sha256sum; } | sha256sum)
if [ "$stamp" != "$(cat "$out/stamp" 2>/dev/null)" ]; then
	rm -f "$out/stamp"
	# Kbuild writes beside the source, so each kernel builds in its own copy.
	mkdir -p "$out"/src/{kmod,tests/standin}
	(cd "$out/src" && sources | xargs -0 -r rm)
	sources | xargs -0 cp -p --parents -t "$out/src"
	modules=(kmod/peerlane.ko tests/standin/driver/nvidia.ko)
	# The soak kernel has no DCB.
	[ "$1" = soak ] || modules+=(tests/standin/nic/standin_nic.ko)
	for module in "${modules[@]}"; do
		PATH=$kernel_path quietly make -j2 -C "$kernel/headers" M="$out/src/${module%/*}" CONFIG_DEBUG_INFO_BTF_MODULES= modules
		objcopy --strip-debug "$out/src/$module" "$out/${module##*/}"
	done
	quietly make -j2 -C tests/standin O="$out"
	echo "$stamp" >"$out/stamp"
fi
echo "$out"
