#!/bin/bash
# live.sh FOLDER OLD NEW: in the rig, makes deb.sh's folder the running system, so that the
# modules that DKMS built are loaded and the packages' scripts have a kernel of their own.
. tests/packages/checks.sh
[ -n "${PEERLANE_RIG-}" ] || fail "this is for the rig only"
old=$2 new=$3

rmmod peerlane
mkdir /tmp/{standin,upper,work,system}
cp /usr/lib/x86_64-linux-gnu/{libcuda,libnvidia-ml}.so.1 /tmp/standin
mount -t overlay -o "lowerdir=$1,upperdir=/tmp/upper,workdir=/tmp/work" system /tmp/system
for dir in etc var usr; do mount --bind /tmp/system/$dir /$dir; done
cd /tmp/system/work
export PATH=/usr/sbin:/usr/bin LD_LIBRARY_PATH=/tmp/standin
# Compiling takes minutes under emulation, and deb.sh has checked that part.
mount --bind /bin/true /usr/sbin/dkms
/lib/systemd/systemd-udevd --daemon >/dev/null 2>&1

# loaded VERSION: that module has a device for the group alone, and serves a member.
member() { setpriv --reuid nobody --regid nogroup --groups peerlane "$@"; }
loaded() {
	prints "$1" cat /sys/module/peerlane/version
	prints 'root:peerlane 660' stat -c '%U:%G %a' /dev/peerlane
	prints "*\"direct\": 4194304*$sum*" member peerlane load --json --route p2p --sha256 $file
}
file=/mnt/nvme/file
head -c 4M /dev/urandom >$file
sum=$(sha256sum <$file | cut -c-64)

step "at boot"
/lib/systemd/systemd-modules-load
udevadm settle
loaded "$new"

step "after an installation"
rmmod peerlane
quietly /var/lib/dpkg/info/peerlane-dkms.postinst configure
loaded "$new"

step "an upgrade and a removal while a pin is held"
rmmod peerlane
insmod old/peerlane.ko*
peerlane bench read --route p2p --seconds 3600 $file &
holder=$!
until [[ $(peerlane pins) == *live* ]]; do kill -0 $holder; done
kill -STOP $holder
prints "*version $old of the module stays loaded*" dpkg -i new/peerlane-dkms_*.deb
loaded "$old"
prints '*the module stays loaded*' dpkg --purge peerlane-dkms
prints 'root:peerlane 660' stat -c '%U:%G %a' /dev/peerlane
prints '*live*' peerlane pins

step "a removal without pins"
kill -KILL $holder
until [ "$(cat /sys/module/peerlane/refcnt)" = 0 ]; do sleep 0.1; done
quietly dpkg -i new/peerlane-dkms_*.deb
quietly dpkg --purge peerlane-dkms
[ ! -e /sys/module/peerlane ] && [ ! -e /dev/peerlane ] || fail "the module is still loaded"
udevadm control --exit
