//go:build e2e

package nic

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

const slab = 2 << 20

// smallPool returns a manager whose relay pool has three slabs, the fewest that a NIC takes.
func smallPool(t *testing.T) *peerlane.Manager {
	m := manager(t, peerlane.PolicyP2P)
	pins := standin.Pins(t)
	// Four slabs' worth is pinned, and their BAR addresses hold three whole blocks.
	standin.Set(t, standin.Layout, "misaligned")
	standin.Set(t, standin.BARBudget, (pins+1)*4*slab+slab/2)
	promises.Must(m.Alloc(t.Context(), 0, slab)).Close()
	standin.Set(t, standin.Layout, "contiguous")
	standin.Set(t, standin.BARBudget, -1)
	module := promises.Must(gpu.OpenModule())
	defer module.Close()
	if all := promises.Must(module.Pins()); len(all) != pins+1 || slices.ContainsFunc(all, func(p gpu.PinRecord) bool { return p.WindowBytes != 3*slab }) {
		t.Fatalf("the pins are not pools of three slabs: %+v", all)
	}
	return m
}

// A side is a manager with a buffer that all its connections use.
type side struct {
	*peerlane.Manager
	means  peerlane.Means
	buffer *peerlane.Buffer
}

func newSide(t *testing.T, m *peerlane.Manager, e end, data []byte) side {
	return side{m, e.means, e.allocate(t, m, data)}
}

// A link is a connection between two sides.
type link struct {
	a, b     *peerlane.Conn
	from, to *peerlane.Region
}

func newLinks(t *testing.T, count int, sender, receiver side) (links []link) {
	for range count {
		a, b := connect(t, sender.Manager, receiver.Manager, &peerlane.ConnOptions{QueuePairs: 1, Timeout: patience})
		links = append(links, link{a, b, register(t, a, sender.buffer, 0, sender.means), register(t, b, receiver.buffer, 0, receiver.means)})
	}
	return links
}

func (l link) moveRange(ctx context.Context, offset, length int64, progress func(int64)) error {
	sending := background(func() error {
		return move(ctx, l.a, peerlane.OpSend, peerlane.Range{Region: l.from, Offset: offset, Length: length}, true)
	})
	err := move(ctx, l.b, peerlane.OpReceive, peerlane.Range{Region: l.to, Offset: offset, Length: length, Progress: progress}, true)
	return errors.Join(err, <-sending)
}

func expectSuccess(t *testing.T, c *peerlane.Conn) {
	t.Helper()
	for _, done := range collect(t, c) {
		if done.Err != nil {
			t.Fatal(done.Err)
		}
	}
}

// relayedRead returns a request that takes a slab of the relay pool, and has been proven.
func relayedRead(t *testing.T, m *peerlane.Manager) peerlane.Request {
	const size = 8192
	q := peerlane.Request{
		File: promises.NewFile(t, m, rigtest.Dirs(t)[0], promises.Random(9, size)), Buffer: relayed.allocate(t, m, make([]byte, size)), Length: size,
	}
	expectRead(t, m, q)
	return q
}

func expectRead(t *testing.T, m *peerlane.Manager, q peerlane.Request) {
	t.Helper()
	var result peerlane.Result
	reading := background(func() (err error) {
		result, err = m.Read(t.Context(), q)
		return err
	})
	if err := await(t, "reading a file", reading); err != nil || result.Routes.Relay != q.Length {
		t.Fatalf("reading a file: %+v, %v", result.Routes, err)
	}
}

func TestRoceLongSendsLeaveThePoolForTheirReceives(t *testing.T) {
	const count = 8
	m, data := manager(t, peerlane.PolicyP2P), promises.Random(1, count*slab)
	sender, receiver := newSide(t, m, relayed, data), newSide(t, m, relayed, make([]byte, len(data)))
	links, read := newLinks(t, 6, sender, receiver), relayedRead(t, m)
	postAll := func(c *peerlane.Conn, op peerlane.Op, region *peerlane.Region) {
		for i := range int64(count) {
			post(t, c, peerlane.Message{Op: op, Region: region, Offset: i * slab, Length: slab})
		}
	}
	for _, l := range links {
		postAll(l.a, peerlane.OpSend, l.from)
	}
	expectRead(t, m, read)
	for _, l := range slices.Backward(links) {
		postAll(l.b, peerlane.OpReceive, l.to)
		expectSuccess(t, l.b)
		expectSuccess(t, l.a)
	}
	expectContents(t, receiver.buffer, data)
}

// More connections wait for their peers than the pool has slabs, and the last to begin is the first to be answered.
func TestRoceWaitingMessagesHoldUpNothing(t *testing.T) {
	rigtest.Need(t, "roce")
	const count, length = 4, 5000
	for _, c := range []struct {
		name       string
		sendsFirst bool
		peer       string
	}{
		{"sends to the same pool", true, "same"}, {"sends to another pool", true, "other"}, {"sends to the host", true, "host"},
		{"receives from the same pool", false, "same"}, {"receives from another pool", false, "other"}, {"receives from the host", false, "host"},
	} {
		t.Run(c.name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
			defer cancel()
			m, data := smallPool(t), promises.Random(2, (2*count+1)*length)
			n, far := m, relayed
			if c.peer == "other" {
				n = smallPool(t)
			} else if c.peer == "host" {
				n, far = manager(t, peerlane.PolicyAuto), onHost
			}
			sender, receiver := newSide(t, m, relayed, data), newSide(t, n, far, make([]byte, len(data)))
			if !c.sendsFirst {
				sender, receiver = newSide(t, n, far, data), newSide(t, m, relayed, make([]byte, len(data)))
			}
			links, read := newLinks(t, count, sender, receiver), relayedRead(t, m)
			halves := func(i int, sends bool) {
				for k := range 2 {
					l, at := links[i], int64(2*i+k)*length
					if sends {
						post(t, l.a, peerlane.Message{Op: peerlane.OpSend, Region: l.from, Offset: at, Length: length})
					} else {
						post(t, l.b, peerlane.Message{Op: peerlane.OpReceive, Region: l.to, Offset: at, Length: length})
					}
				}
			}
			for i := range links {
				halves(i, c.sendsFirst)
			}
			if c.peer == "other" {
				// That pool is in as much demand, the other way round.
				for _, l := range newLinks(t, 2, receiver, sender) {
					if c.sendsFirst {
						post(t, l.a, peerlane.Message{Op: peerlane.OpSend, Region: l.from, Length: 1})
					} else {
						post(t, l.b, peerlane.Message{Op: peerlane.OpReceive, Region: l.to, Length: 1})
					}
				}
			}
			expectRead(t, m, read)
			if err := links[1].moveRange(ctx, 2*count*length, length, nil); err != nil {
				t.Fatal(err)
			}
			for i, l := range slices.Backward(links) {
				halves(i, !c.sendsFirst)
				expectSuccess(t, l.b)
				expectSuccess(t, l.a)
			}
			expectContents(t, receiver.buffer, data)
		})
	}
}

func TestRoceWaitingImmediatesHoldUpNoReadOrWrite(t *testing.T) {
	const length = 1<<20 + 100
	m, n, data := smallPool(t), manager(t, peerlane.PolicyAuto), promises.Random(3, 2*length)
	sender, receiver := newSide(t, m, relayed, data), newSide(t, n, onHost, make([]byte, 2*length))
	links := newLinks(t, 4, sender, receiver)
	var remote peerlane.RemoteRegion
	for i, l := range links {
		remote = promises.Must(register(t, l.b, receiver.buffer, both, peerlane.MeansHost).Remote())
		post(t, l.a, peerlane.Message{Op: peerlane.OpWriteImmediate, Region: l.from, Length: length, Remote: remote, Immediate: uint32(i)})
	}
	last := links[len(links)-1]
	for _, message := range []peerlane.Message{{Op: peerlane.OpWrite, Offset: length}, {Op: peerlane.OpRead, Offset: 2*length - 100}} {
		message.Region, message.Length, message.Remote, message.RemoteOffset = last.from, 100, remote, length
		if err := await(t, "a read or write", background(func() error { return perform(t.Context(), last.a, message) })); err != nil {
			t.Fatal(err)
		}
	}
	for i, l := range slices.Backward(links) {
		if got := outcome(t, l.b, peerlane.Message{Op: peerlane.OpReceive}); got.Err != nil || !got.HasImmediate || got.Immediate != uint32(i) {
			t.Fatalf("%+v", got)
		}
		expectContents(t, receiver.buffer, data[:length+100])
		expectSuccess(t, l.a)
	}
	copy(data[2*length-100:], data[length:])
	expectContents(t, sender.buffer, data)
}

// Nine connections take more than half of the staging pool, and the rest a slab each, past three quarters.
func TestRoceManyStagedReceivesWaitTheirTurn(t *testing.T) {
	const count, length = 42, 100
	m, n, data := manager(t, peerlane.PolicyAuto), manager(t, peerlane.PolicyStaged), promises.Random(4, count*length)
	receiver := newSide(t, n, staged, make([]byte, slab+len(data)))
	links := newLinks(t, count, newSide(t, m, onHost, data), receiver)
	for i, l := range links {
		post(t, l.b, slices.Repeat([]peerlane.Message{{Op: peerlane.OpReceive, Region: l.to, Offset: int64(i) * length, Length: slab}}, 8)...)
	}
	for i, l := range slices.Backward(links) {
		post(t, l.a, peerlane.Message{Op: peerlane.OpSend, Region: l.from, Offset: int64(i) * length, Length: length})
		receiving := background(func() error {
			var done [1]peerlane.MessageCompletion
			_, err := l.b.Wait(t.Context(), done[:])
			return cmp.Or(err, done[0].Err)
		})
		if err := await(t, "a receive", receiving); err != nil {
			t.Fatalf("connection %d: %v", i, err)
		}
	}
	expectContents(t, receiver.buffer, data)
}

func TestRoceReceivesTakeEightSlabsAtATime(t *testing.T) {
	const count, length = 11, 100
	m, n, data := manager(t, peerlane.PolicyAuto), manager(t, peerlane.PolicyStaged), promises.Random(7, count*length)
	receiver := newSide(t, n, staged, make([]byte, slab+len(data)))
	sender, full := newSide(t, m, onHost, data), 0
	// The pool grows in the background, so the first rounds get fewer.
	rigtest.Await(t, "two rounds with eight slabs", func() bool {
		l, before := newLinks(t, 1, sender, receiver)[0], held(t, "mr")
		var sends []peerlane.Message
		for at := int64(0); at < count*length; at += length {
			post(t, l.b, peerlane.Message{Op: peerlane.OpReceive, Region: l.to, Offset: at, Length: slab})
			sends = append(sends, peerlane.Message{Op: peerlane.OpSend, Region: l.from, Offset: at, Length: length})
		}
		if slabs := held(t, "mr") - before; slabs > 8 {
			t.Fatalf("%d slabs are registered", slabs)
		} else if slabs == 8 {
			full++
		}
		succeed(t, l.a, sends...)
		expectSuccess(t, l.b)
		return full == 2
	})
	expectContents(t, receiver.buffer, data)
}

func TestRocePassesOverAPoolOfTwoSlabs(t *testing.T) {
	m := manager(t, peerlane.PolicyAuto)
	standin.Set(t, standin.BARBudget, 2*slab+slab/2)
	means, reasons, err := m.ProbeNIC(t.Context(), rigtest.RDMADevice, relayed.allocate(t, m, make([]byte, 100)))
	if expectCodes(t, reasons, "dma-buf", "peermem", "unregistered", "bar-full", "software-rdma"); err != nil || means != peerlane.MeansStaged {
		t.Errorf("%s, %v", means, err)
	}
}

func TestRoceARangesProgressMayWaitForAnotherRange(t *testing.T) {
	const size = 5 << 20
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	m, data := smallPool(t), promises.Random(5, size+100)
	receiver := newSide(t, m, relayed, make([]byte, len(data)))
	links := newLinks(t, 2, newSide(t, m, relayed, data), receiver)
	post(t, links[1].b, peerlane.Message{Op: peerlane.OpReceive, Region: links[1].to, Length: 1})
	inner := sync.OnceValue(func() error { return links[1].moveRange(ctx, size, 100, nil) })
	if err := errors.Join(links[0].moveRange(ctx, 0, size, func(int64) { inner() }), inner()); err != nil {
		t.Fatal(err)
	}
	expectContents(t, receiver.buffer, data)
}

// emptyPool has three reads of a file keep the three slabs until release is called: their
// flushes wait for a kernel. Requests that name the returned stream do not.
func emptyPool(t *testing.T, m *peerlane.Manager) (stream uintptr, release func()) {
	read, idle := relayedRead(t, m), standin.NewStream(t, 0)
	read.Stream = idle.Handle
	standin.Set(t, standin.FlushWaits, true)
	flushes, endKernel := standin.Flushes(t), standin.NewStream(t, 0).Occupy()
	var reads sync.WaitGroup
	release = func() { endKernel(); reads.Wait() }
	t.Cleanup(release)
	for range 3 {
		reads.Go(func() { m.Read(context.Background(), read) })
	}
	for start := time.Now(); standin.Flushes(t) < flushes+3; time.Sleep(time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatal("the reads did not get a slab each")
		}
	}
	return idle.Handle, release
}

func TestRoceAWaitForASlabEnds(t *testing.T) {
	rigtest.Need(t, "roce")
	for _, name := range []string{
		"proof/context", "proof/connection", "proof/manager", "probe/manager", "range/context", "range/connection", "write/connection", "write/manager",
	} {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			m, n := smallPool(t), manager(t, peerlane.PolicyAuto)
			a, b := connect(t, m, n, nil)
			buffer, far := relayed.allocate(t, m, make([]byte, 100)), register(t, b, promises.Must(n.AllocHost(100)), both, peerlane.MeansHost)
			waiter, ending, _ := strings.Cut(name, "/")
			var region *peerlane.Region
			if waiter == "range" || waiter == "write" {
				region = register(t, a, buffer, 0, peerlane.MeansRelay)
			}
			stream, release := emptyPool(t, m)
			waiting := background(func() (err error) {
				switch waiter {
				case "proof":
					_, err = a.Register(ctx, buffer, nil)
				case "probe":
					_, _, err = m.ProbeNIC(ctx, rigtest.RDMADevice, buffer)
				case "range":
					go b.SendRange(t.Context(), peerlane.Range{Region: far, Length: 100})
					_, err = a.ReceiveRange(ctx, peerlane.Range{Region: region, Length: 100, Stream: stream})
				case "write":
					err = perform(ctx, a, peerlane.Message{Op: peerlane.OpWrite, Region: region, Length: 100, Remote: promises.Must(far.Remote()), Stream: stream})
				}
				return err
			})
			expectWaiting(t, "the "+waiter, waiting)
			want, end := peerlane.ErrClosed, map[string]func() error{"connection": a.Close, "manager": m.Close}[ending]
			if end == nil {
				want, end = context.Canceled, func() error { cancel(); return nil }
			}
			closing := background(end)
			expectError(t, await(t, "the "+waiter, waiting), want, "")
			// The manager has to wait for the reads.
			if ending == "manager" {
				release()
			}
			if err := await(t, "Close", closing); err != nil {
				t.Error(err)
			}
			if release(); ending != "manager" {
				// Nobody is left in the pool's queue, to be kept a slab.
				emptyPool(t, m)
			}
		})
	}
}

// matchFrame begins the frames in which sends and receives look for each other.
const matchFrame = "PLNC\x01\x0c"

// spy is a control stream that counts those frames.
type spy struct {
	net.Conn
	old     bool // its end says nothing of them in its greeting
	matches *atomic.Int64
}

func (s spy) Write(p []byte) (int, error) {
	if s.matches.Add(int64(bytes.Count(p, []byte(matchFrame)))); s.old {
		p = bytes.Replace(p, []byte(`"matches"`), []byte(`"unknown"`), 1)
	}
	return s.Conn.Write(p)
}

func TestRoceAPeerIsAskedOnlyIfNeededAndAble(t *testing.T) {
	rigtest.Need(t, "roce")
	for _, old := range []bool{false, true} {
		t.Run(fmt.Sprint("old=", old), func(t *testing.T) {
			m, n := manager(t, peerlane.PolicyAuto), smallPool(t)
			sender, receiver := newSide(t, m, onHost, make([]byte, 100)), newSide(t, n, relayed, make([]byte, 100))
			var links [3]link
			var matches [3]atomic.Int64
			for i := range links {
				left, right := net.Pipe()
				a, b := connectOver(t, spy{left, old, &matches[i]}, spy{right, old, &matches[i]}, m, n, nil)
				links[i] = link{a, b, register(t, a, sender.buffer, 0, sender.means), register(t, b, receiver.buffer, 0, receiver.means)}
				post(t, b, peerlane.Message{Op: peerlane.OpReceive, Region: links[i].to, Length: 100})
			}
			// The first receive has the only slab that is lent unmatched, and an old peer's two can be had.
			for _, i := range []int{1, 2, 0} {
				succeed(t, links[i].a, peerlane.Message{Op: peerlane.OpSend, Region: links[i].from, Length: 100})
				if expectSuccess(t, links[i].b); (matches[i].Load() > 0) != (i > 0 && !old) {
					t.Errorf("connection %d exchanged %d frames", i, matches[i].Load())
				}
			}
		})
	}
}

// Each connection has a goroutine for each half of its messages, for ranges, and for notes, beside reads of a file.
func TestRoceManyGoroutinesShareASmallPool(t *testing.T) {
	const count, rounds, piece = 4, 12, 20_000
	ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
	defer cancel()
	m, data := smallPool(t), promises.Random(6, 2*count*rounds*piece)
	receiver, read := newSide(t, m, relayed, make([]byte, len(data))), relayedRead(t, m)
	links := newLinks(t, count, newSide(t, m, relayed, data), receiver)
	group, ctx := errgroup.WithContext(ctx)
	repeat := func(do func(round int64) error) {
		group.Go(func() (err error) {
			for round := int64(0); round < rounds && err == nil; round++ {
				err = do(round)
			}
			return err
		})
	}
	for i, l := range links {
		at := func(round int64) int64 { return 2 * (int64(i)*rounds + round) * piece }
		for c, message := range map[*peerlane.Conn]peerlane.Message{l.a: {Op: peerlane.OpSend, Region: l.from}, l.b: {Op: peerlane.OpReceive, Region: l.to}} {
			repeat(func(round int64) error {
				message.Offset, message.Length = at(round), piece
				return c.Post([]peerlane.Message{message})
			})
		}
		repeat(func(round int64) error { return l.moveRange(ctx, at(round)+piece, piece, func(int64) { m.Counters() }) })
		repeat(func(int64) error { return l.a.Tell(ctx, nil) })
		repeat(func(int64) error { _, err := l.b.Hear(ctx); return err })
	}
	repeat(func(int64) error { _, err := m.Read(ctx, read); return err })
	if err := group.Wait(); err != nil {
		t.Fatal(err)
	}
	for _, l := range links {
		expectSuccess(t, l.a)
		expectSuccess(t, l.b)
	}
	expectContents(t, receiver.buffer, data)
}
