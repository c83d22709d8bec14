#!/bin/bash
# rehearse.sh [FLAG...]: runs make gpu-check as a machine with a GPU would, on the stand-in. It
# gets the tracked files, the archive, Python and the plainest tools: no Go, compiler or xz.
set -euo pipefail
cd "$(dirname "$0")/../.."

top=$PWD/build/gpu-check-rehearsal
rm -rf "$top"
mkdir -p "$top"/{bin,checkout/build}
make -s -C tests/standin O="$top/standin"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$top/checkout"
cp build/gpu-check.tar.xz "$top/checkout/build"
for tool in sh make dirname rm env sed paste; do ln -s "$(command -v $tool)" "$top/bin"; done
ln -s "$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')" "$top/bin/python3"

# The stand-in has no direct route, so the best verdict is INCOMPLETE, which make calls an error.
env -i PATH="$top/bin" LD_LIBRARY_PATH="$top/standin" STANDIN_COPY_DELAY_US=0 \
	make -s -C "$top/checkout" gpu-check GPU_CHECK_FLAGS="-mib 320 $*" || true

report=$(echo "$top"/checkout/build/gpu-check-results/*/report.md)
fail() { echo "rehearsal: FAILED: $1; see $report" >&2 && exit 1; }
grep -q '^    INCOMPLETE: .* 0 failed' "$report" || fail "something failed"
! grep -q 'used up the time' "$report" || fail "the time ran out"
for step in certify "staged TestStreams" "staged TestExtents" "staged TestCache" "bench buffers" "bench submit" "bench pinned"; do
	grep -q "$step | [0-9]" "$report" || fail "there was no step $step"
done
echo "rehearsal: passed"
