#!/bin/sh
# run.sh [FLAG...]: runs the bundle, unpacked afresh if it came as an archive. That needs either xz or Python.
set -eu
cd "$(dirname "$0")/../.."

archive=build/gpu-check.tar.xz
if [ -f $archive ]; then
	rm -rf build/gpu-check
	if command -v xz >/dev/null; then
		tar -C build -xJf $archive
	else
		"${PYTHON:-python3}" -m tarfile -e $archive build
	fi
elif [ ! -d build/gpu-check ]; then
	echo "There is no $archive: copy it from a machine that has run make gpu-check-dir." >&2
	exit 1
fi
exec build/gpu-check/run -results build/gpu-check-results "$@"
