#!/bin/bash
# bundle.sh DIR [cuda-check]: gathers all that the GPU check runs, and the kernels if that
# target was made. DIR is laid out like the checkout, so that tests find built files by
# the same relative paths.
set -euo pipefail
shopt -s nullglob

final=$1
out=$final.new
rm -rf "$out"
mkdir -p "$out/build"

cp -a build/peerlane build/libpeerlane*.so* build/cufile build/capi build/cufile-tests build/safetensors "$out/build"
rm -f "$out/build/cufile-tests/nvidia" # a link into this machine's cache
cp --parents cgo/peerlane.h "$out"     # by which tests recognise the top
cp tests/gpucheck/torch_gds.py "$out"

packages=$(go list -tags e2e -f '{{if or .TestGoFiles .XTestGoFiles}}{{.Dir}}{{end}}' ./tests/e2e/... ./tests/gpucheck/{staged,kernel})
while read -r dir; do
	dir=$(realpath --relative-to=. "$dir")
	mkdir -p "$out/$dir"
	if [ "$dir" = tests/e2e/postgres ]; then
		# A server and a filled cluster are too large to carry unasked.
		if [ ! -d build/postgres ]; then
			echo "make build/postgres was not run before make gpu-check-dir" >"$out/$dir/not-run"
			continue
		fi
		cp -a build/postgres "$out/build"
	elif [ "$dir" = tests/gpucheck/kernel ]; then
		if [ -z "${2:-}" ]; then
			echo "make gpu-check-dir had neither NVCC nor micromamba to fetch one" >"$out/$dir/not-run"
			continue
		fi
		cp -a --parents build/ring/gpu "$out"
	fi
	go test -c -vet=off -tags e2e -ldflags '-s -w' -o "$out/$dir/test" "./$dir"
	[ ! -d "$dir/testdata" ] || cp -a "$dir/testdata" "$out/$dir"
done <<<"$packages"

go build -ldflags '-s -w' -o "$out/run" ./tests/gpucheck
strip "$out"/build/{peerlane,libpeerlane-core.so,capi/example-go}
rm -rf "$final"
mv "$out" "$final"
