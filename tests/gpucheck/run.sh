#!/bin/sh
# run.sh [FLAG...]: unpacks the bundle afresh and runs it. It needs either xz or Python.
set -eu
cd "$(dirname "$0")/../.."

archive=build/gpu-check.tar.xz
if [ ! -f $archive ]; then
	echo "There is no $archive: copy it from a machine that has run make gpu-check-bundle." >&2
	exit 1
fi
rm -rf build/gpu-check
if command -v xz >/dev/null; then
	tar -C build -xJf $archive
else
	"${PYTHON:-python3}" -m tarfile -e $archive build
fi
exec build/gpu-check/run -results build/gpu-check-results "$@"
