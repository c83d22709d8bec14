#!/bin/bash
# guest.sh CYCLES SEED: the soak, as it runs in the rig. The rig itself fails on any kernel report.
set -euo pipefail

debug=/sys/kernel/debug
die() { echo "soak: $*" >&2 && exit 1; }

# kmemleak names an object only once it is five seconds old, and unchanged between two scans.
check_for_leaks() {
	local leaks
	sleep 6
	for _ in 1 2 3; do echo scan >$debug/kmemleak; done
	leaks=$(<$debug/kmemleak)
	[ -z "$leaks" ] || die "kmemleak found $(grep -c ^unreferenced <<<"$leaks") leaks:"$'\n'"${leaks:0:4000}"
}

mount -t debugfs none $debug
[[ $(dmesg) == *'KernelAddressSanitizer initialized'* ]] || die "KASAN is off"
cache_types=$(<$debug/x86/pat_memtype_list)

build/soak cycles "$1" "$2"

# By default, allocations that may sleep are spared, and so are single pages. Those stay spared in
# PIN, where only memory hot-plug takes any, and answers a failure with a warning.
echo 0 | tee $debug/fail{slab,_page_alloc,_usercopy}/verbose >/dev/null
echo N >$debug/failslab/ignore-gfp-wait
build/soak sweep PIN
echo N | tee $debug/fail_page_alloc/ignore-gfp-{wait,highmem} >/dev/null
echo 0 >$debug/fail_page_alloc/min-order
build/soak sweep mmap

for held in pins allocations; do
	[ "$(</sys/module/nvidia/parameters/$held)" = 0 ] || die "the provider still has $held"
done
diff <(echo "$cache_types") $debug/x86/pat_memtype_list || die "a cache type is still reserved"
# Once while the modules' symbols can name a leak, and once for what only their variables held.
check_for_leaks
modprobe -r --wait 30000 peerlane nvidia
if [ -e /sys/module/peerlane ] || [ -e /sys/module/nvidia ]; then die "a module is still loaded"; fi
check_for_leaks
grep -Eq '^ *debug_locks: +1$' /proc/lockdep_stats || die "lockdep has turned itself off"
echo "no leak, no wrong byte; both modules unloaded, and lockdep is still on"
