#!/bin/bash
# Holds our cufile.h against NVIDIA's, and the drop-in's exports against its library's.
set -euo pipefail
cd "$(dirname "$0")/../.."
export LC_ALL=C

cufile=$(scripts/fetch.sh cufile) && cuda=$(scripts/fetch.sh cuda)
out=build/cufile-abi && mkdir -p $out
# These came after 1.17.
later='cuFile(Readv|Writev)|CUfileIOVec'

"$CC" -Werror -fsyntax-only -I cgo/cufile -isystem "$cuda" tests/abi/cufile_check.c

# gcc can restate every constant, struct and prototype of a header in Go's syntax, one to a line.
describe() {
	echo '#include <cufile.h>' | "$CC" -D_GNU_SOURCE -I "$1" -isystem "$cuda" -fdump-go-spec=$out/spec -x c -c -o /dev/null -
	grep -Ei '^(// )?(const|type|func) _(sizeof_)?(cu_?file|sockaddr_t)' $out/spec | grep -Ev "$later" | sed 's/= (1<<1)$/= 2/' | sort -u
}
describe "$cufile" >$out/theirs
describe cgo/cufile >$out/ours
grep -q '^func _cuFileRead ' $out/theirs
diff $out/theirs $out/ours

# It must compile alone too, in old C and in C++.
"$CC" -std=c99 -pedantic -Wall -Wextra -Werror -fsyntax-only -x c cgo/cufile/cufile.h
"$CXX" -std=c++11 -pedantic -Wall -Wextra -Werror -fsyntax-only -x c++ cgo/cufile/cufile.h

exports() { nm -D --defined-only --format=just-symbols "$1"; }
diff <(exports "$cufile/libcufile.so.0" | grep ^cuFile) <(exports build/cufile/libcufile.so.0 | grep -Ev "$later")
