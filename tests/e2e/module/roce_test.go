//go:build e2e

package module

import (
	"io"
	"slices"
	"testing"

	"github.com/peerlane/peerlane/internal/verbs"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

// A loopback is a queue pair that is connected to itself.
type loopback struct {
	t           testing.TB
	domain      *verbs.Domain
	completions *verbs.CompletionQueue
	pair        *verbs.QueuePair
}

func newLoopback(t testing.TB) loopback {
	keep := func(c io.Closer, err error) {
		t.Helper()
		check(t, err)
		t.Cleanup(func() { check(t, c.Close()) })
	}
	l := loopback{t: t}
	nic, err := verbs.Open(rigtest.RDMADevice)
	keep(nic, err)
	l.domain, err = nic.NewDomain()
	keep(l.domain, err)
	l.completions, err = nic.NewCompletionQueue(4)
	keep(l.completions, err)
	l.pair, err = l.domain.NewQueuePair(l.completions, 1)
	keep(l.pair, err)

	ports, err := nic.Ports()
	check(t, err)
	i := slices.IndexFunc(ports[0].GIDs, func(g verbs.GID) bool { return g.RoCEv2 && g.Address.Unmap().Is4() })
	if i < 0 {
		t.Fatalf("no IPv4 GID in %+v", ports[0])
	}
	gid := ports[0].GIDs[i]
	check(t, l.pair.Connect(verbs.Link{
		Port: 1, GIDIndex: gid.Index, GID: gid.Address, Global: true, MTU: ports[0].MTU, ReadsOut: 1, ReadsIn: 1, Retries: verbs.MaxRetries,
	}, l.pair.Number))
	return l
}

func (l loopback) write(to *verbs.Memory, data []byte) {
	buffer := anonymous(l.t, len(data))
	copy(buffer, data)
	from, err := l.domain.Register(addressOf(buffer), int64(len(buffer)), 0)
	check(l.t, err)
	defer from.Close()
	_, err = l.pair.Post([]verbs.Work{{
		Opcode: verbs.Write, Flags: verbs.Signaled, Length: uint32(len(data)),
		Address: from.Address, Key: from.LocalKey, RemoteAddress: to.Address, RemoteKey: to.RemoteKey,
	}}, false)
	check(l.t, err)
	var done [1]verbs.Completion
	eventually(l.t, "the write has completed", func() bool {
		n, err := l.completions.Poll(done[:])
		check(l.t, err)
		return n == 1
	})
	check(l.t, done[0].Err())
}

func TestRoceRegionKeepsPinDraining(t *testing.T) {
	rigtest.Need(t, "roce")
	d, nic := openDevice(t), newLoopback(t)
	m, p := d.pinNew(block)
	pinned := m.locate(0, chunk)
	region, err := nic.domain.Register(addressOf(p.mmap(0, block)), block, verbs.RemoteWrite)
	check(t, err)
	defer func() { check(t, region.Close()) }()
	check(t, p.Close())
	m.free()
	d.wantStuck()

	// A peer can still write, but not to the memory that the driver hands out next.
	next, theirs, late := allocate(t, block), randomBytes(block), randomBytes(chunk)
	standin.CopyIn(t, uintptr(next.address), theirs)
	nic.write(region, late)
	wantGPUBytes(t, pinned, late)
	next.wantBytes(0, theirs)
}
