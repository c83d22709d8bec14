#!/bin/bash
# check-modules.sh lint: builds both modules with sparse and W=1; any warning fails.
# check-modules.sh abi:  compiles our declarations of NVIDIA's kernel API against the real header.
set -euo pipefail
unset MAKEFLAGS MAKELEVEL
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# kbuild DIRECTORY ARGUMENT...: a clean build prints nothing.
kbuild() {
	local output
	if ! output=$(make -s -j2 -C "$kernel/headers" M="$work/$version/$1" CONFIG_DEBUG_INFO_BTF_MODULES= "${@:2}" 2>&1) || [ -n "$output" ]; then
		printf '%s\n%s fails on Linux %s\n' "${output//$work\/$version\//}" "$1" "$version" >&2
		exit 1
	fi
}

for version in 6.1 6.12; do
	kernel=$(scripts/fetch.sh "kernel-$version")
	mkdir "$work/$version"
	find kmod tests/standin tests/abi \( -name '*.[ch]' -o -name Kbuild \) -exec cp --parents -t "$work/$version" {} +
	case ${1:-} in
	lint)
		kbuild kmod W=1 C=1 modules
		kbuild tests/standin/driver W=1 C=1 modules
		kbuild tests/standin/nic W=1 C=1 modules
		;;
	abi)
		nvidia=$(scripts/fetch.sh nv-p2p)
		printf 'obj-m := nv_p2p_check.o\nccflags-y := -Werror -I%s -I%s\n' "$work/$version/kmod" "$nvidia" >"$work/$version/tests/abi/Kbuild"
		kbuild tests/abi nv_p2p_check.o
		;;
	*) echo "usage: $0 lint|abi" >&2 && exit 2 ;;
	esac
done
