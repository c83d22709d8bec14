//go:build e2e

// Package ring tests rings over Soft-RoCE: with both ends in one process, and
// between two machines.
package ring

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

// spin is short, since the rig's few processors must also be the NIC.
const spin = 100 * time.Microsecond

func must[T any](value T, err error) T { return promises.Must(value, err) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectError(t *testing.T, err, kind error, text string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %v with %q", err, kind, text)
	}
}

func expectCounts(t *testing.T, ring *peerlane.Ring, want peerlane.RingCounts) {
	t.Helper()
	if got := ring.Counts(); got != want {
		t.Errorf("counts:\n got %+v\nwant %+v", got, want)
	}
}

// patience bounds a test's waits, so that a hang fails it and not the whole boot.
const patience = 4 * time.Minute

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func background(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

// manager admits the software device, and checks that nothing outlives it.
func manager(t *testing.T, machine string) *peerlane.Manager {
	rigtest.Need(t, machine)
	m := must(peerlane.New(&peerlane.Options{TryUnlisted: true}))
	t.Cleanup(func() {
		if err := m.Close(); err != nil && !errors.Is(err, peerlane.ErrClosed) {
			t.Error("close:", err)
		}
		if left := rigtest.Run(t, "rdma", "resource", "show", "ctx"); left != "" {
			t.Error("left behind:", left)
		}
	})
	return m
}

// again returns the command that runs this test in another process, in which
// isAgain is true, with some more variables.
func again(t *testing.T, variables ...string) []string {
	return append(variables, "RING_TEST_AGAIN=1", must(os.Executable()), "-test.run=^"+t.Name()+"$", "-test.v")
}

func isAgain() bool { return os.Getenv("RING_TEST_AGAIN") != "" }

func connect(t *testing.T, m *peerlane.Manager) (a, b *peerlane.Conn) {
	left, right := net.Pipe()
	options := &peerlane.ConnOptions{QueuePairs: 1, Timeout: time.Minute}
	second := background(func() (err error) {
		b, err = m.Connect(t.Context(), right, options)
		return err
	})
	a, err := m.Connect(t.Context(), left, options)
	check(t, errors.Join(err, <-second))
	return a, b
}

// ends are a ring and its sender, with their buffers.
type ends struct {
	ring           *peerlane.Ring
	sender         *peerlane.RingSender
	target, source *peerlane.Buffer
}

func (e *ends) open(ctx context.Context, a, b *peerlane.Conn, ringOptions, senderOptions peerlane.RingOptions) (ringErr, senderErr error) {
	ringOptions.Spin, senderOptions.Spin, senderOptions.Kernel = spin, spin, false
	second := background(func() (err error) {
		e.sender, err = b.OpenRingSender(ctx, e.source, senderOptions)
		return err
	})
	e.ring, ringErr = a.OpenRing(ctx, e.target, ringOptions)
	return ringErr, <-second
}

// openIn opens a ring in target, and a sender in host memory.
func openIn(t *testing.T, m *peerlane.Manager, target *peerlane.Buffer, o peerlane.RingOptions) *ends {
	a, b := connect(t, m)
	e := &ends{target: target, source: must(m.AllocHost(o.SenderSize()))}
	check(t, errors.Join(e.open(patient(t), a, b, o, o)))
	return e
}

// A stream is numbered RPC requests, to be echoed.
type stream struct {
	options peerlane.RingOptions
	count   int
	// A message is shortest bytes long, and up to spread more.
	shortest, spread int64
	// window is how far the sender runs ahead of the newest reply.
	window int
	// Only the last of every so many is echoed, if this is set. The rest are checked and released.
	every int
	// lost, if set, says which messages are not to arrive. The last one does.
	lost func(number int) bool
}

var noise = promises.Random(1, 1<<17)

func (s stream) length(number int) int64 { return s.shortest + int64(number)*61%(s.spread+1) }

func (s stream) message(number int) []byte {
	header := peerlane.RPCHeader{Function: peerlane.RPCFunction("echo"), Length: uint32(s.length(number) - peerlane.RPCHeaderSize), ID: uint32(number)}
	return append(header.Append(nil), noise[number*13%(1<<16):][:header.Length]...)
}

// after returns the first message from number on that is to arrive.
func (s stream) after(number int) int {
	for s.lost != nil && number < s.count && s.lost(number) {
		number++
	}
	return number
}

func (s stream) echoed(number int) bool { return s.every == 0 || (number+1)%s.every == 0 }

// counts returns what a ring shows that has echoed the stream.
func (s stream) counts() (c peerlane.RingCounts) {
	for number := s.after(0); number < s.count; number = s.after(number + 1) {
		c.Published++
		if c.Bytes += s.length(number); s.echoed(number) {
			c.Replies++
			c.ReplyBytes += s.length(number)
		}
	}
	c.Lost = int64(s.count) - c.Published
	return c
}

// play sends the stream, and checks every reply.
func (s stream) play(ctx context.Context, sender *peerlane.RingSender, source *peerlane.Buffer) error {
	replies := make([]peerlane.RingReply, 64)
	for sent, due := 0, 0; due < s.count; {
		for ; sent < min(s.count, due+s.window); sent++ {
			offset, err := sender.Next(ctx)
			if err != nil {
				return err
			}
			message := s.message(sent)
			if host := source.Bytes(); host != nil {
				copy(host[offset:], message)
			} else {
				must(source.WriteAt(message, offset))
			}
			if number, err := sender.Send(ctx, int64(len(message))); err != nil {
				return err
			} else if number != uint64(sent) {
				return errors.New("a message has the wrong number")
			}
		}
		n, err := sender.Wait(ctx, replies)
		if err != nil {
			return err
		}
		for _, reply := range replies[:n] {
			got := make([]byte, reply.Length)
			if host := source.Bytes(); host != nil {
				copy(got, host[reply.Offset:])
			} else {
				must(source.ReadAt(got, reply.Offset))
			}
			if due = s.after(due + max(s.every-1, 0)); !bytes.Equal(got, s.message(due)) {
				return errors.New("a reply is not the echo of its message")
			}
			due++
		}
	}
	return nil
}

// view returns a function that reads a ring's slots without asking peerlane:
// on the rig's GPU, from outside the machine. The shim's GPU is not the rig's.
func view(t *testing.T, target *peerlane.Buffer, size int64) func() []byte {
	if host := target.Bytes(); host != nil {
		return func() []byte { return host }
	} else if isAgain() {
		return func() []byte { return standin.CopyOut(t, target.Pointer(), size) }
	}
	extents := promises.Extents(t, target.Pointer(), size)
	return func() []byte { return rigtest.ReadGPU(t, extents) }
}

// echo checks every message of the stream where it lies, and has the GPU copy it to its reply.
func (s stream) echo(t *testing.T, ring *peerlane.Ring, target *peerlane.Buffer) {
	t.Helper()
	ctx, messages, engine := patient(t), make([]peerlane.RingMessage, s.options.Slots), standin.NewStream(t, 0)
	slots := view(t, target, int64(s.options.Slots)*s.options.SlotSize)
	for due := 0; due < s.count; {
		n, err := ring.Wait(ctx, messages)
		if err != nil {
			t.Fatalf("waiting for message %d: %v; %+v", due, err, ring.Counts())
		}
		memory := slots()
		for _, m := range messages[:n] {
			if due = s.after(due); m.Number != uint64(due) || m.Slot != due%s.options.Slots {
				t.Fatalf("%+v came in place of message %d; %+v", m, due, ring.Counts())
			}
			if got, want := memory[m.Offset:][:m.Length], s.message(due); !bytes.Equal(got, want) {
				t.Fatalf("message %d is %x, not %x", due, got, want)
			}
			if target.Bytes() != nil {
				copy(memory[m.ReplyOffset:], memory[m.Offset:][:m.Length])
			} else if s.echoed(due) {
				engine.Copy(target.Pointer()+uintptr(m.ReplyOffset), target.Pointer()+uintptr(m.Offset), m.Length)
			}
			due++
		}
		engine.Synchronize()
		for _, m := range messages[:n] {
			if !s.echoed(int(m.Number)) {
				m.Length = 0
			}
			if err := ring.Answer(m, m.Length); err != nil {
				t.Fatalf("answering message %d: %v; %+v", m.Number, err, ring.Counts())
			}
		}
	}
}

// run plays and echoes the stream.
func (s stream) run(t *testing.T, e *ends) {
	t.Helper()
	ctx := patient(t)
	playing := background(func() error { return s.play(ctx, e.sender, e.source) })
	s.echo(t, e.ring, e.target)
	check(t, <-playing)
	expectCounts(t, e.ring, s.counts())
}
