#!/bin/bash
# As much of the RPMs as Debian can check: their dependencies, their files, and their scripts' syntax.
cd "$(dirname "$0")/../.." && . tests/packages/checks.sh

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
rpm() { command rpm --root "$root" "$@"; }

step "rpm: make rpm"
quietly make rpm

step "rpm: install into a folder, without scripts"
quietly rpm -i --nodeps --noscripts "$PWD"/build/peerlane*.rpm
prints peerlane-libs rpm -q --qf '%{NAME}' --whatprovides 'libpeerlane.so.0()(64bit)'
prints '*libc.so.6*libpeerlane.so.0*' rpm -q --requires peerlane-cufile
quietly rpm -qa --provides
[[ $output != *libcufile* && $output != *core* ]] || fail "a private library is on offer: $output"
for script in POSTTRANS PREUN; do
	prints '*/usr/libexec/peerlane/setup-module*' rpm -q --qf "%{$script}" peerlane-dkms
	quietly sh -nc "$output"
done
[ -x "$root/usr/libexec/peerlane/setup-module" ] || fail "the scripts have nothing to run"

prints '*into host memory*' "$root/usr/bin/peerlane" load --host LICENSE
quietly cc -o "$root/load" examples/c/load.c -I "$root/usr/include" -L "$root/usr/lib64" -lpeerlane
prints 'host: *' env LD_LIBRARY_PATH="$root/usr/lib64" "$root/load" LICENSE host

step "rpm: erase"
quietly rpm -e --noscripts peerlane{,-libs,-devel,-cufile,-dkms}
prints '' find "$root" -name '*peerlane*'
