//go:build e2e

// Package nic tests RDMA connections, with both ends in one process on one
// Soft-RoCE device.
package nic

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/capi"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
)

const both = peerlane.RemoteRead | peerlane.RemoteWrite

// manager admits the software device.
func manager(t *testing.T, policy peerlane.Policy) *peerlane.Manager {
	rigtest.Need(t, "roce")
	m := promises.Must(peerlane.New(&peerlane.Options{Policy: policy, TryUnlisted: true}))
	t.Cleanup(func() {
		if err := m.Close(); err != nil && !errors.Is(err, peerlane.ErrClosed) {
			t.Error("close:", err)
		}
	})
	return m
}

// rerun runs the test again under a command and returns true, unless this is that run.
func rerun(t *testing.T, command ...string) bool {
	rigtest.Need(t, "roce")
	if os.Getenv("NIC_TEST_RERUN") != "" {
		return false
	}
	t.Setenv("NIC_TEST_RERUN", "1")
	command = append(command, promises.Must(os.Executable()), "-test.run=^"+t.Name()+"$", "-test.v")
	if output := capi.Output(t, exec.CommandContext(t.Context(), command[0], command[1:]...)); !strings.Contains(output, "--- PASS: "+t.Name()) {
		t.Error(output)
	}
	return true
}

func connectOver(t *testing.T, left, right net.Conn, m, n *peerlane.Manager, options *peerlane.ConnOptions) (a, b *peerlane.Conn) {
	t.Helper()
	second := background(func() (err error) {
		b, err = n.Connect(t.Context(), right, options)
		return err
	})
	a, err := m.Connect(t.Context(), left, options)
	if err := errors.Join(err, <-second); err != nil {
		t.Fatal(err)
	}
	return a, b
}

func connect(t *testing.T, m, n *peerlane.Manager, options *peerlane.ConnOptions) (a, b *peerlane.Conn) {
	t.Helper()
	left, right := net.Pipe()
	return connectOver(t, left, right, m, n, options)
}

func background(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

// patience bounds a wait that only a hang makes long.
const patience = 40 * time.Second

// await returns what a background call did.
func await(t *testing.T, what string, call <-chan error) error {
	t.Helper()
	select {
	case err := <-call:
		return err
	case <-time.After(patience):
		t.Fatal(what, "did not return")
		return nil
	}
}

// expectWaiting gives a background call the time to return, which it must not use.
func expectWaiting(t *testing.T, what string, call <-chan error) {
	t.Helper()
	select {
	case err := <-call:
		t.Fatalf("%s did not wait: %v", what, err)
	case <-time.After(300 * time.Millisecond):
	}
}

// filled returns a GPU buffer that holds data.
func filled(t *testing.T, m *peerlane.Manager, data []byte) *peerlane.Buffer {
	buffer := promises.Must(m.Alloc(t.Context(), 0, int64(len(data))))
	promises.Must(buffer.WriteAt(data, 0))
	return buffer
}

func register(t *testing.T, c *peerlane.Conn, buffer *peerlane.Buffer, access peerlane.Access, want peerlane.Means) *peerlane.Region {
	t.Helper()
	region, err := c.Register(t.Context(), buffer, &peerlane.RegionOptions{Access: access})
	if err != nil {
		t.Fatal(err)
	}
	if region.Means() != want {
		t.Fatalf("registered by %s, not %s: %v", region.Means(), want, region.Reasons())
	}
	return region
}

func post(t *testing.T, c *peerlane.Conn, messages ...peerlane.Message) {
	t.Helper()
	if err := c.Post(messages); err != nil {
		t.Fatal(err)
	}
}

// collect waits for everything outstanding.
func collect(t *testing.T, c *peerlane.Conn) []peerlane.MessageCompletion {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	done := make([]peerlane.MessageCompletion, c.Outstanding())
	for at := 0; at < len(done); {
		n, err := c.Wait(ctx, done[at:])
		if at += n; err != nil {
			t.Fatalf("%d of %d completions: %v", at, len(done), err)
		}
	}
	return done
}

// succeed runs messages that must all move their whole length.
func succeed(t *testing.T, c *peerlane.Conn, messages ...peerlane.Message) (sum peerlane.Summary) {
	t.Helper()
	for i := range messages {
		messages[i].Tag = uint64(i)
	}
	post(t, c, messages...)
	for _, done := range collect(t, c) {
		if m := messages[done.Tag]; done.Err != nil || done.Bytes != m.Length || done.Op != m.Op {
			t.Fatalf("message %d moved %d of %d bytes: %v", done.Tag, done.Bytes, m.Length, done.Err)
		}
		sum.Add(done.Result)
	}
	return sum
}

// outcome runs one message.
func outcome(t *testing.T, c *peerlane.Conn, message peerlane.Message) peerlane.MessageCompletion {
	t.Helper()
	post(t, c, message)
	return collect(t, c)[0]
}

// move runs a send or a receive to its end: as a range, or as the connection's only message.
func move(ctx context.Context, c *peerlane.Conn, op peerlane.Op, q peerlane.Range, ranged bool) (err error) {
	switch {
	case !ranged:
		return perform(ctx, c, peerlane.Message{Op: op, Region: q.Region, Offset: q.Offset, Length: q.Length, Stream: q.Stream})
	case op == peerlane.OpSend:
		_, err = c.SendRange(ctx, q)
	default:
		_, err = c.ReceiveRange(ctx, q)
	}
	return err
}

// perform is outcome for any goroutine.
func perform(ctx context.Context, c *peerlane.Conn, message peerlane.Message) error {
	if err := c.Post([]peerlane.Message{message}); err != nil {
		return err
	}
	var done [1]peerlane.MessageCompletion
	_, err := c.Wait(ctx, done[:])
	return cmp.Or(err, done[0].Err)
}

func expectContents(t *testing.T, buffer *peerlane.Buffer, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	promises.Must(buffer.ReadAt(got, 0))
	promises.Same(t, "buffer", got, want)
}

func expectCodes(t *testing.T, reasons []peerlane.Reason, want ...string) {
	t.Helper()
	if !slices.EqualFunc(reasons, want, func(r peerlane.Reason, code string) bool { return r.Code == code }) {
		t.Errorf("reasons %v, want the codes %v", reasons, want)
	}
}

func expectError(t *testing.T, err, kind error, text string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %q with %q", err, kind, text)
	}
}

// held counts what the kernel holds of one kind for processes, and not for its own use.
func held(t *testing.T, kind string) int {
	return strings.Count(rigtest.Run(t, "rdma", "resource", "show", kind), " pid ")
}

func expectNothingLeft(t *testing.T) {
	t.Helper()
	for _, kind := range []string{"qp", "mr", "cq", "pd"} {
		if left := held(t, kind); left > 0 {
			t.Errorf("left behind: %d of kind %s", left, kind)
		}
	}
}
