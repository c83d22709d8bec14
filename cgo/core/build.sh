#!/bin/bash
# build.sh OUTPUT: builds the core, from the top of the checkout, with a runtime that leaves
# the host's signals alone.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Go refuses to overlay a toolchain that it has downloaded into the module cache, unless by another path.
ln -s "$(go env GOROOT)" "$work/go"
export GOROOT=$work/go

# By this table the runtime takes some signals, unblocks others on its threads, and adds SA_ONSTACK
# to every handler. It passes over a row without flags. Those that keep theirs are the faults,
# and the two by which glibc reaches every thread.
table=$GOROOT/src/runtime/sigtab_linux_generic.go
sed -E '\%^\s*/\* (4|5|7|8|11|31|32|33) \*/%! s%^(\s*/\* [0-9]+ \*/ \{)[^,]*,%\10,%' "$table" >"$work/table.go"
if [ "$(grep -cE '^\s*/\* [0-9]+ \*/ \{0,' "$work/table.go")" != 57 ]; then
	echo "$0: the signal table of $(go env GOVERSION) is not the 65 numbered rows that this script edits" >&2
	exit 1
fi
printf '{"Replace": {"%s": "%s"}}\n' "$table" "$work/table.go" >"$work/overlay.json"

# With preemption by signal, Go's threads would still unblock and send SIGURG. No other way
# of turning it off works in a process that has rewritten its environment.
"$GOROOT/bin/go" build -buildmode=c-shared -overlay "$work/overlay.json" -o "$1" \
	-ldflags "-X=runtime.godebugDefault=asyncpreemptoff=1 -extldflags \"'-Wl,--version-script=$PWD/cgo/core/core.map'\"" ./cgo/core
rm -f "${1%.so}.h"
