//go:build e2e

package module

import (
	"errors"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/standin"
)

// holdInPipe leaves a plain reference to a window's first page in a pipe, until release is called.
func holdInPipe(t testing.TB, window []byte) (release func()) {
	t.Helper()
	r, w, err := os.Pipe()
	check(t, err)
	release = func() { r.Close(); w.Close() }
	t.Cleanup(release)
	_, err = unix.Vmsplice(int(w.Fd()), []unix.Iovec{{Base: &window[0], Len: 1}}, 0)
	check(t, err)
	return release
}

// wantStuck checks that the only pin is draining, and stays so while a younger one comes and goes.
func (d device) wantStuck() {
	d.t.Helper()
	_, younger := d.pinNew(block)
	younger.mmap(0, block)
	check(d.t, younger.Close())
	eventually(d.t, "the younger pin has drained", func() bool { return len(d.list()) < 2 })
	time.Sleep(100 * time.Millisecond)
	if pins := d.list(); len(pins) != 1 || pins[0].State != sys.StateDraining || standin.Pins(d.t) != 1 {
		d.t.Fatalf("want one draining pin that the provider still holds; got %+v", pins)
	}
}

func TestPipeKeepsPinDraining(t *testing.T) {
	d := openDevice(t)
	_, p := d.pinNew(2 * block)
	release := holdInPipe(t, p.mmap(2*block-page, page))
	check(t, p.Close())
	d.wantStuck()
	release()
}

func TestFixedBufferKeepsPinDraining(t *testing.T) {
	d := openDevice(t)
	_, p := d.pinNew(block)
	ring, err := sys.UringSetup(1, new(sys.UringParams))
	check(t, err)
	defer unix.Close(ring)
	err = registerBuffer(ring, p.mmap(0, block))
	check(t, p.Close())
	if !hasFixedBuffers() {
		wantErrno(t, "registering on 6.1", err, unix.EOPNOTSUPP)
		return
	}
	check(t, err)
	d.wantStuck()
}

func TestOverlapIsRefused(t *testing.T) {
	d := openDevice(t)
	m := allocate(t, 3*block)
	first, second := d.pin(m.address, block), d.pin(m.address+block, block+chunk)
	wantErrno(t, "same range", d.tryPin(m.address, block), unix.EBUSY)
	wantErrno(t, "a part without a window", d.tryPin(m.address+2*block, 2*chunk), unix.EBUSY)
	check(t, d.tryPin(m.address+2*block+chunk, chunk))

	release := holdInPipe(t, first.mmap(0, page))
	check(t, first.Close())
	wantErrno(t, "draining", d.tryPin(m.address+chunk, chunk), unix.EAGAIN)
	wantErrno(t, "draining and live", d.tryPin(m.address, 2*block), unix.EBUSY)
	release()
	check(t, second.Close())
	eventually(t, "the range can be pinned again", func() bool {
		err := d.tryPin(m.address, 3*block)
		if err != nil && !errors.Is(err, unix.EAGAIN) {
			t.Fatal(err)
		}
		return err == nil
	})
}

func TestQuotaIsPerUserAndCountsDrainingPins(t *testing.T) {
	d := openDevice(t)
	setQuota(t, "4")
	m := allocate(t, 4*block)
	p := d.pin(m.address, block)
	release := holdInPipe(t, p.mmap(0, page))
	check(t, p.Close())
	wantErrno(t, "just over", d.tryPin(m.address+block, block+chunk), unix.EDQUOT)
	d.pin(m.address+block, block)
	if info := d.info(); info.Quota != 2*block || info.Used != 2*block {
		t.Errorf("got %+v, want 4 MiB of 4 used", info)
	}
	wantErrno(t, "full", d.tryPin(m.address+2*block, chunk), unix.EDQUOT)
	asUser(t, 1001, func() {
		d.pin(m.address+3*block, chunk)
		if used := d.info().Used; used != chunk {
			t.Errorf("another user has %d bytes pinned, want %d", used, chunk)
		}
	})
	release()
	d.awaitPins(2)
	check(t, d.tryPin(m.address+2*block, block))
}
