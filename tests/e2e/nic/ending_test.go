//go:build e2e

package nic

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/standin"
)

// muffled is a stream whose writes can be made to vanish.
type muffled struct {
	net.Conn
	silent atomic.Bool
	open   bool // closing it only ends its reads
}

func (m *muffled) Close() error {
	if m.open {
		return m.SetReadDeadline(time.Now())
	}
	return m.Conn.Close()
}

func (m *muffled) Write(p []byte) (int, error) {
	if m.silent.Load() {
		return len(p), nil
	}
	return m.Conn.Write(p)
}

func TestRoceAWaitingEndLearnsOfTheOther(t *testing.T) {
	m := manager(t, peerlane.PolicyStaged)
	buffer := promises.Must(m.Alloc(t.Context(), 0, 4096))

	// Here the stream gives no sign that the peer's queue pairs are gone. The NIC takes a while to give up.
	left, right := net.Pipe()
	quiet := &muffled{Conn: right, open: true}
	lonely, gone := connectOver(t, left, quiet, m, m, &peerlane.ConnOptions{Timeout: time.Minute})
	quiet.silent.Store(true)
	gone.Close()
	post(t, lonely, peerlane.Message{Op: peerlane.OpSend})
	// Meanwhile, waiting for just as long must do a healthy connection no harm.
	patient, late := connect(t, m, m, nil)
	post(t, patient, peerlane.Message{Op: peerlane.OpReceive})

	for text, happen := range map[string]func(*peerlane.Conn, *muffled){
		"the peer closed it":      func(peer *peerlane.Conn, _ *muffled) { peer.Close() },
		"has gone":                func(_ *peerlane.Conn, stream *muffled) { stream.Close() },
		"has not answered for 2s": func(_ *peerlane.Conn, stream *muffled) { stream.silent.Store(true) },
		"no peerlane frame":       func(_ *peerlane.Conn, stream *muffled) { stream.Write([]byte("GET / HTTP/1.1\r\n")) },
	} {
		left, right := net.Pipe()
		stream := &muffled{Conn: right}
		a, b := connectOver(t, left, stream, m, m, &peerlane.ConnOptions{Timeout: 2 * time.Second, Depth: 2})
		receive := peerlane.Message{Op: peerlane.OpReceive, Region: register(t, a, buffer, 0, peerlane.MeansStaged), Length: 4096}
		post(t, a, receive, receive, receive, peerlane.Message{Op: peerlane.OpSend})
		waiting := background(func() error {
			_, err := a.ReceiveRange(t.Context(), peerlane.Range{})
			return err
		})
		if err := b.Tell(t.Context(), []byte("last words")); err != nil {
			t.Fatal(err)
		}
		happen(b, stream)
		for _, done := range collect(t, a) {
			expectError(t, done.Err, peerlane.ErrDisconnected, text)
		}
		expectError(t, <-waiting, peerlane.ErrDisconnected, text)
		expectError(t, a.Post([]peerlane.Message{receive}), peerlane.ErrDisconnected, text)
		if note, err := a.Hear(t.Context()); string(note) != "last words" {
			t.Errorf("heard %q, %v", note, err)
		}
		if err := a.Close(); err != nil {
			t.Error(err)
		}
		b.Close()
	}
	unanswered := collect(t, lonely)[0]
	expectError(t, unanswered.Err, peerlane.ErrDisconnected, "NIC does not answer")
	t.Log("the NIC gave up after", unanswered.Latency)
	time.Sleep(time.Second)
	succeed(t, late, peerlane.Message{Op: peerlane.OpSend})
	if err := errors.Join(collect(t, patient)[0].Err, lonely.Close(), patient.Close(), late.Close()); err != nil {
		t.Error(err)
	}
	expectNothingLeft(t)
}

func TestRoceNotesThatNobodyHearsEndTheConnection(t *testing.T) {
	m := manager(t, peerlane.PolicyAuto)
	a, b := connect(t, m, m, nil)
	post(t, a, peerlane.Message{Op: peerlane.OpReceive})
	for i := range 257 {
		if err := a.Tell(t.Context(), []byte{byte(i)}); err != nil {
			t.Fatalf("note %d: %v", i, err)
		}
	}
	expectError(t, collect(t, a)[0].Err, peerlane.ErrDisconnected, "more than 256 notes")
	for i := range 256 {
		if note, err := b.Hear(t.Context()); err != nil || note[0] != byte(i) {
			t.Fatalf("note %d: %v, %v", i, note, err)
		}
	}
}

func TestRoceRangesThatCannotFinishEndBothSides(t *testing.T) {
	const size = 6 << 20
	m := manager(t, peerlane.PolicyStaged)
	source, target := filled(t, m, make([]byte, size)), promises.Must(m.Alloc(t.Context(), 0, size))
	for _, text := range []string{"room for 100", "cancelled", "copy"} {
		t.Run(text, func(t *testing.T) {
			a, b := connect(t, m, m, &peerlane.ConnOptions{QueuePairs: 1, Depth: 1})
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			from := register(t, a, source, 0, peerlane.MeansStaged)
			in := peerlane.Range{Region: register(t, b, target, 0, peerlane.MeansStaged), Length: size}
			kind := peerlane.ErrDisconnected
			switch text {
			case "cancelled":
				in.Progress, kind = func(int64) { cancel() }, context.Canceled
			case "copy":
				standin.Set(t, standin.FailCopy, 3)
			default:
				in.Length = 100
			}
			sending := background(func() error {
				_, err := a.SendRange(t.Context(), peerlane.Range{Region: from, Length: size})
				return err
			})
			got, err := b.ReceiveRange(ctx, in)
			if !errors.Is(err, kind) || got.Bytes >= size {
				t.Errorf("received %d bytes: %v", got.Bytes, err)
			}
			expectError(t, <-sending, peerlane.ErrDisconnected, text)
		})
	}
	m.Close()
	expectNothingLeft(t)
}

func TestRoceClosingTheManagerStopsTheNIC(t *testing.T) {
	const size = 16 << 20
	m, n := manager(t, peerlane.PolicyP2P), manager(t, peerlane.PolicyAuto)
	a, b := connect(t, m, n, nil)
	remote := promises.Must(register(t, b, promises.Must(n.AllocHost(size)), both, peerlane.MeansHost).Remote())
	into := register(t, a, promises.Must(m.Alloc(t.Context(), 0, size)), 0, peerlane.MeansWindow)
	post(t, a, peerlane.Message{Op: peerlane.OpRead, Region: into, Length: size, Remote: remote}, peerlane.Message{Op: peerlane.OpReceive})
	if err := m.Close(); err != nil {
		t.Error(err)
	}
	for _, done := range collect(t, a) {
		if whole := done.Op == peerlane.OpRead && done.Bytes == size; !whole {
			expectError(t, done.Err, peerlane.ErrClosed, "connection")
		}
	}
	if b.Close(); standin.Pins(t) != 0 {
		t.Errorf("%d pins are left", standin.Pins(t))
	}
	expectNothingLeft(t)
}

// Each region and ring is the last to hold its memory, so that closing it has to call the GPU.
func TestRoceEverythingMayCloseBesideTheManager(t *testing.T) {
	n := manager(t, peerlane.PolicyAuto)
	owner, _ := connect(t, n, n, nil)
	pd, allocations := domainOf(t, n, owner), standin.Allocations(t)
	for round := range 8 {
		m := manager(t, peerlane.PolicyAuto)
		a, b := connect(t, m, m, &peerlane.ConnOptions{QueuePairs: 1})
		var buffers []*peerlane.Buffer
		alloc := func() *peerlane.Buffer {
			buffers = append(buffers, promises.Must(m.Alloc(t.Context(), 0, 2<<20)))
			return buffers[len(buffers)-1]
		}
		idle, busy, flushed := register(t, a, alloc(), 0, peerlane.MeansWindow), register(t, a, alloc(), 0, peerlane.MeansWindow), register(t, b, alloc(), 0, peerlane.MeansWindow)
		own := promises.Must(m.RegisterVerbs(t.Context(), pd, alloc(), nil))
		options, slots, source := peerlane.RingOptions{Slots: 4, SlotSize: 64, Spin: time.Microsecond}, alloc(), alloc()
		var sender *peerlane.RingSender
		opening := background(func() (err error) {
			sender, err = b.OpenRingSender(t.Context(), source, options)
			return err
		})
		forKernel := options
		forKernel.Kernel = true
		ring := promises.Must(a.OpenRing(t.Context(), slots, forKernel))
		if err := <-opening; err != nil {
			t.Fatal(err)
		}
		post(t, a, peerlane.Message{Op: peerlane.OpReceive, Region: busy, Length: 1})
		for _, buffer := range buffers {
			buffer.Close()
		}

		var others sync.WaitGroup
		for i, call := range []func() error{
			idle.Close, busy.Close, own.Close, ring.Close, sender.Close, a.Close, b.Close,
			func() error { return ring.Serve(t.Context()) },
			func() (err error) {
				for ; err == nil; time.Sleep(100 * time.Microsecond) {
					err = flushed.Flush()
				}
				return err
			},
		} {
			others.Go(func() {
				time.Sleep(time.Duration((i+round)%4) * time.Millisecond)
				if err := call(); err != nil && !errors.Is(err, peerlane.ErrClosed) && !errors.Is(err, peerlane.ErrDisconnected) {
					t.Errorf("call %d: %v", i, err)
				}
			})
		}
		time.Sleep(time.Duration(round) * time.Millisecond)
		if err := m.Close(); err != nil {
			t.Error(err)
		}
		// This is before the others have returned.
		if pins, left := standin.Pins(t), standin.Allocations(t)-allocations; pins != 0 || left != 0 {
			t.Errorf("round %d: the manager has closed, and %d pins and %d allocations are left", round, pins, left)
		}
		others.Wait()
	}
}

func TestRoceBothEndsLearnWhyConnectingFailed(t *testing.T) {
	m := manager(t, peerlane.PolicyAuto)
	left, right := net.Pipe()
	other := background(func() error {
		_, err := m.Connect(t.Context(), right, nil)
		return err
	})
	_, err := m.Connect(t.Context(), left, &peerlane.ConnOptions{NIC: "mlx5_9"})
	expectError(t, err, peerlane.ErrNoNIC, "only rxe0")
	expectError(t, <-other, peerlane.ErrDisconnected, "mlx5_9")

	left, _ = net.Pipe()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err = m.Connect(ctx, left, nil)
	expectError(t, err, context.DeadlineExceeded, "connect")
	expectNothingLeft(t)
}
