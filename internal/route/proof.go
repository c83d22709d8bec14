package route

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/nvme"
)

// proof records whether one drive and one GPU have really exchanged data. Some
// chipsets drop peer traffic and report success. An outcome is nil until there
// is one: a trial that could not be run decides nothing.
type proof struct{ read, write atomic.Pointer[outcome] }

// standing returns the first failure among the outcomes, or else whether any
// is still missing.
func (p *pair) standing(write bool) (failure *Reason, owed bool) {
	for _, proof := range p.proofs {
		known := proof.read.Load()
		if write && known == passed {
			known = proof.write.Load()
		}
		if known == nil {
			owed = true
		} else if known != passed {
			return known.obstacle, false
		}
	}
	return nil, owed
}

// proveReads proves each drive that holds part of the range.
func (p *pair) proveReads(ctx context.Context, f *File, s *site, from, to int64) (*Reason, error) {
	if failure, owed := p.standing(false); !owed {
		return failure, nil
	}
	samples, err := f.Volume.Locate(f.main, from, to-from, false)
	if err != nil {
		return unreadable(ctx, f, err)
	}
	t := trial{site: s, file: f.queued}
	defer t.end()
	for _, sample := range samples {
		if known := &p.proofs[sample.Drive].read; known.Load() == nil {
			if err := t.decide(ctx, known, t.read, sample, "a test read from "+f.Volume.Drives[sample.Drive].Name+" into"); err != nil {
				return unreadable(ctx, f, err)
			}
		}
	}
	if failure, _ := p.standing(false); failure != nil || s.proven.Load() {
		return failure, nil
	}
	// The range is all holes. No drive takes part, but the CPU's zeros must
	// still reach the right memory.
	var zeros atomic.Pointer[outcome]
	unit := f.readLimits.OffsetAlign
	if err := t.decide(ctx, &zeros, t.read, nvme.Sample{Offset: alignDown(from, unit), Length: unit}, "a test read of a hole into"); err != nil {
		return unreadable(ctx, f, err)
	}
	return zeros.Load().obstacle, nil
}

// unreadable answers for a read whose proof could not be run. Its sample is
// part of the range, so a fault of the storage is the read's own.
func unreadable(ctx context.Context, f *File, err error) (*Reason, error) {
	if fault := storageFault(err); fault != nil {
		return nil, f.wrap("read", fault)
	}
	return unproven(ctx, f, err)
}

// unwritableFor is how long a write proof that could not be run is left alone.
// A full disk may have room again, but is slow to ask.
const unwritableFor = time.Second

// proveWrites proves every drive of the volume in both directions, on an
// unnamed file beside f, so that no failure can harm the user's data.
func (p *pair) proveWrites(ctx context.Context, f *File, s *site) (*Reason, error) {
	if failure, owed := p.standing(true); !owed {
		return failure, nil
	}
	if known := p.unwritable.Load(); known != nil {
		return known, nil
	}
	err := p.tryWrites(ctx, f, s)
	failure, owed := p.standing(true)
	if !owed {
		return failure, nil
	}
	if err == nil {
		err = errors.New("a temporary file does not reach every drive")
	}
	// Staging may still work, as an overwrite does on a full disk, but p2p has no other way.
	if fault := storageFault(err); fault != nil && f.router.config.OnlyPeer {
		return nil, f.wrap("write", fault)
	}
	failure, err = unproven(ctx, f, err)
	p.unwritable.Store(failure)
	time.AfterFunc(unwritableFor, func() { p.unwritable.CompareAndSwap(failure, nil) })
	return failure, err
}

func (p *pair) tryWrites(ctx context.Context, f *File, s *site) error {
	if f.deviceSize >= 0 {
		return errors.New("a raw device has no room for a test write")
	}
	path, err := os.Readlink(fmt.Sprintf("/proc/self/fd/%d", f.fd))
	if err != nil {
		return err
	}
	scratch, err := os.OpenFile(filepath.Dir(path), unix.O_TMPFILE|unix.O_RDWR|unix.O_EXCL|unix.O_DIRECT, 0o600)
	if err != nil {
		// ext4 turns read-only when its drive fails, and statfs may not show it. A
		// directory that is mounted so, around a file that is not, stays an obstacle.
		var file, dir unix.Statfs_t
		_, _ = unix.Fstatfs(f.fd, &file), unix.Statfs(filepath.Dir(path), &dir)
		if errors.Is(err, unix.EROFS) && dir.Flags&^file.Flags&unix.ST_RDONLY == 0 {
			return errTurnedReadOnly
		}
		return fmt.Errorf("no temporary file for a test write: %w", err)
	}
	defer scratch.Close()
	volume, err := nvme.Inspect(scratch)
	if err != nil || volume.Device != f.Volume.Device || volume.Obstacle != nil {
		return errors.Join(fmt.Errorf("%s is no place for a test write", filepath.Dir(path)), err)
	}
	size := max(2*f.Volume.Stripe, maxBounce)
	if err := unix.Fallocate(int(scratch.Fd()), 0, 0, size); err != nil {
		return fmt.Errorf("no room for a test write: %w", err)
	}
	samples, err := f.Volume.Locate(scratch, 0, size, true)
	if err != nil {
		return err
	}
	t := trial{site: s, file: nvme.NewFile(int(scratch.Fd()), f.readLimits.OffsetAlign)}
	defer t.end()
	for _, sample := range samples {
		proof, name := p.proofs[sample.Drive], f.Volume.Drives[sample.Drive].Name
		if err := t.decide(ctx, &proof.write, t.write, sample, "a test write to "+name+" from"); err != nil {
			return err
		}
		if err := t.decide(ctx, &proof.read, t.read, sample, "a test read from "+name+" into"); err != nil {
			return err
		}
	}
	return nil
}

func unproven(ctx context.Context, f *File, err error) (*Reason, error) {
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return reasonf(CodeUnproven, "the proof for %s could not be run: %v", f.Volume.Name, f.explain(err)), nil
}

// trial holds what proofs work with: a block of the GPU, and host memory.
type trial struct {
	site      *site
	file      *nvme.File
	gpu, host *slab
}

// The places in a trial's host memory.
const (
	wantAt = iota * slabSize / 2
	gotAt
)

func (t *trial) decide(ctx context.Context, known *atomic.Pointer[outcome], test func(nvme.Sample) (bool, error), sample nvme.Sample, what string) (err error) {
	// Always in this order, so that two trials cannot wait for each other.
	if t.gpu == nil {
		if t.gpu, err = t.site.relay.borrow(ctx); err != nil {
			return err
		}
	}
	if t.host == nil {
		if t.host, err = t.site.staging.borrow(ctx); err != nil {
			return err
		}
	}
	ok, err := test(sample)
	switch {
	case err != nil:
		return err
	case ok:
		t.site.proven.Store(true)
		known.CompareAndSwap(nil, passed)
	default:
		known.Store(&outcome{failedProof("%s GPU %d did not deliver the right bytes", what, t.site.device.Ordinal)})
	}
	return nil
}

func (t *trial) end() {
	if t.gpu != nil {
		t.site.relay.give(t.gpu)
	}
	if t.host != nil {
		t.site.staging.give(t.host)
	}
}

// transfer moves the sample to or from memory, and returns its real length,
// which is less at the end of the file.
func (t *trial) transfer(sample nvme.Sample, address uintptr, write bool) (int64, error) {
	op := nvme.Op{File: t.file, Offset: sample.Offset, Write: write}
	op.AddMemory(address, sample.Length)
	if err := op.Run(); err != nil && (err != io.ErrUnexpectedEOF || op.Done == 0) {
		return 0, err
	}
	return op.Done, nil
}

// undecided filters the error of a peer-to-peer step whose twin in host memory
// has just worked. Unless it passes with time, or the twin now fails too, the
// path is at fault, and trying again would only provoke more PCIe errors.
func (t *trial) undecided(err error, sample nvme.Sample, write bool) error {
	switch err {
	case io.ErrUnexpectedEOF, unix.ENOMEM, unix.ENOSPC, unix.EDQUOT:
		return err
	}
	_, err = t.transfer(sample, t.host.address+gotAt, write)
	return err
}

func (t *trial) bytes(at uintptr, length int64) []byte { return sys.Bytes(t.host.address+at, length) }

// complement puts the opposite of the wanted bytes at gotAt.
func (t *trial) complement(length int64) {
	got := t.bytes(gotAt, length)
	for i, b := range t.bytes(wantAt, length) {
		got[i] = ^b
	}
}

// read fills the GPU's block with the complement of the sample, reads the
// sample peer-to-peer, and fetches it back through the GPU's own engine.
func (t *trial) read(sample nvme.Sample) (bool, error) {
	for range 8 {
		n, err := t.transfer(sample, t.host.address+wantAt, false)
		if err != nil {
			return false, err
		}
		t.complement(n)
		if err := t.site.copy(gpu.HostToDevice, t.gpu.pointer, t.host.pointer+gotAt, n); err != nil {
			return false, err
		}
		if _, err := t.transfer(sample, t.gpu.address, false); err != nil {
			return false, t.undecided(err, sample, false)
		}
		if err := t.site.device.FlushPeerWrites(); err != nil {
			return false, err
		}
		if err := t.site.copy(gpu.DeviceToHost, t.host.pointer+gotAt, t.gpu.pointer, n); err != nil {
			return false, err
		}
		if bytes.Equal(t.bytes(wantAt, n), t.bytes(gotAt, n)) {
			return true, nil
		}
		// A difference proves nothing if somebody has written to the file meanwhile.
		if again, err := t.transfer(sample, t.host.address+gotAt, false); err != nil {
			return false, err
		} else if bytes.Equal(t.bytes(wantAt, n), t.bytes(gotAt, again)) {
			return false, nil
		}
	}
	return false, errors.New("the file keeps changing")
}

// write puts a pattern in the GPU and its complement on the drive, writes the
// pattern peer-to-peer, and reads it back into host memory.
func (t *trial) write(sample nvme.Sample) (bool, error) {
	n := sample.Length
	rand.Read(t.bytes(wantAt, n))
	t.complement(n)
	if err := t.site.copy(gpu.HostToDevice, t.gpu.pointer, t.host.pointer+wantAt, n); err != nil {
		return false, err
	}
	for _, step := range []struct {
		address uintptr
		write   bool
	}{{t.host.address + gotAt, true}, {t.gpu.address, true}, {t.host.address + gotAt, false}} {
		if _, err := t.transfer(sample, step.address, step.write); err != nil && step.address == t.gpu.address {
			return false, t.undecided(err, sample, true)
		} else if err != nil {
			return false, err
		}
	}
	return bytes.Equal(t.bytes(wantAt, n), t.bytes(gotAt, n)), nil
}
