#!/bin/bash
# The Python package is installed outside the checkout, from the wheel and from a git URL.
cd "$(dirname "$0")/../.." && . tests/packages/checks.sh

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
version=$(go run ./cli/peerlane --version) && version=${version##* }
oldest=$(scripts/fetch.sh wheel)/env
glibc=$oldest/x86_64-conda-linux-gnu/sysroot/lib64
with_torch=$(scripts/fetch.sh python)/env/bin/python
user=$PWD/tests/packages/wheel_user.py
install() { quietly "$oldest/bin/python" -I -m pip install --no-index --no-build-isolation --no-cache-dir --target "$@"; }

step "wheel: make wheel"
quietly make wheel PACKAGE_DIR="$work"
snapshot_repository "$work/peerlane.git"
cd "$work"
install from-wheel "peerlane-$version-py3-none-manylinux_2_28_x86_64.whl"
quietly ls from-wheel/peerlane/py.typed from-wheel/peerlane-*.dist-info/licenses/LICENSE
quietly grep -x '==== golang.org/x/sys' from-wheel/peerlane/lib/copyright

step "wheel: what the libraries need"
quietly readelf -dVW from-wheel/peerlane/lib/libpeerlane{.so.0,-core.so}
newest=$(grep -o 'GLIBC_[0-9A-Z_.]*' <<<"$output" | sort -V | tail -1)
printf '%s\n' "$newest" GLIBC_2.28 | sort -CV || fail "the wheel needs $newest"
! grep -E 'NEEDED|RPATH|RUNPATH' <<<"$output" | grep -Ev '\[(lib(c|dl|pthread|resolv)|ld-linux-x86-64)\.so' || fail "the wheel needs more than glibc"

step "wheel: Python 3.10 on glibc 2.28"
# With -S, only the standard library is there.
PYTHONPATH=from-wheel prints "$version 3.10 glibc 2.28" \
	"$glibc/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$glibc" "$oldest/bin/python3.10" -S "$user" files

step "wheel: a model"
PYTHONPATH=from-wheel prints "$version" "$with_torch" "$user" model

step "wheel: pip install git+file://"
install from-git "git+file://$work/peerlane.git"
PYTHONPATH=from-git prints "$version" "$with_torch" "$user" model
