#!/bin/bash
# build.sh [nvidia|own]: builds the cases into build/cufile-tests, against NVIDIA's cufile.h or
# ours. Without an argument it takes NVIDIA's if they can be fetched.
set -euo pipefail
cd "$(dirname "$0")/../.."

out=build/cufile-tests
cc=("${CC:-cc}" -std=gnu11 -D_GNU_SOURCE -O1 -g -Wall -Wextra -Werror -pthread)
rm -rf $out && mkdir -p $out/wheel

if [ "${1:-}" != own ] && cufile=$(scripts/fetch.sh cufile) && cuda=$(scripts/fetch.sh cuda); then
	headers=(-DREAL_HEADERS -isystem "$cufile" -isystem "$cuda")
	ln -s "$cufile" $out/nvidia
elif [ "${1:-}" = nvidia ]; then
	exit 1
else
	echo "cufile: compiling the cases against our own header, and not comparing with NVIDIA's library" >&2
	headers=(-I cgo/cufile)
fi

# Like PyTorch, the program has an RPATH to another libcufile, here an empty one. Only LD_PRELOAD beats it.
"${cc[@]}" -shared -o $out/wheel/libcufile.so.0 -Wl,-soname,libcufile.so.0 -x c /dev/null
# shellcheck disable=SC2016
"${cc[@]}" "${headers[@]}" -o $out/cases tests/cufile/program/*.c -Lbuild/cufile -lcufile -ldl \
	-Wl,--disable-new-dtags,-rpath,'$ORIGIN/wheel',-rpath-link,build
