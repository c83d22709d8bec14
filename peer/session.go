package peer

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/gpu"
)

// Session is an RDMA connection whose ends talk in JSON, and tell each other why
// they fail.
type Session struct {
	// Conn's notes belong to the session: use [Session.Tell] and [Session.Hear].
	Conn *peerlane.Conn
	// Peer is the other end's address on the control stream.
	Peer string

	timeout time.Duration
}

// Converse meets a peer that does the same, connects to it, calls work, and closes
// the connection. If work fails, a peer that is still at work fails with its text.
//
// It looks for the NIC and the GPU of the options before it calls meet, so that
// their absence troubles no peer. A GPU of -1 stands for work on host memory.
func Converse(ctx context.Context, m *peerlane.Manager, meet Meet, o peerlane.ConnOptions, work func(*Session) error) error {
	if err := checkDevices(m, o); err != nil {
		return err
	}
	stream, err := meet(ctx)
	if err != nil {
		return err
	}
	s := &Session{Peer: stream.RemoteAddr().String(), timeout: cmp.Or(o.Timeout, defaultTimeout)}
	if s.Conn, err = m.Connect(ctx, stream, &o); err == nil {
		err = s.end(work(s))
	}
	if errors.Is(err, peerlane.ErrDisconnected) {
		err = fmt.Errorf("%s: %w", s.Peer, err)
	}
	return err
}

func checkDevices(m *peerlane.Manager, o peerlane.ConnOptions) error {
	_, err := m.ChooseNIC(netip.Addr{}, &o)
	switch {
	case err != nil:
	case o.GPU >= 0:
		_, err = gpu.Describe(o.GPU)
	case m.Policy() == peerlane.PolicyP2P:
		err = fmt.Errorf("%w: the buffer is host memory", peerlane.ErrNoPeerToPeer)
	}
	return err
}

// note is a message, or else why its sender gives up.
type note struct {
	Message any    `json:"message,omitempty"`
	Error   string `json:"error,omitempty"`
}

// maxReason leaves room in a note for JSON's escapes.
const maxReason = peerlane.MaxNote / 8

var errGaveUp = errors.New("the peer gave up")

// Tell sends a message as JSON, which must fit in [peerlane.MaxNote] bytes.
func (s *Session) Tell(ctx context.Context, message any) error {
	return s.tell(ctx, note{Message: message})
}

func (s *Session) tell(ctx context.Context, n note) error {
	text, err := json.Marshal(n)
	if err != nil {
		return err
	}
	return s.Conn.Tell(ctx, text)
}

// Hear decodes the peer's next message, or returns its reason to give up as an error.
func (s *Session) Hear(ctx context.Context, message any) error {
	text, err := s.Conn.Hear(ctx)
	if err != nil {
		return err
	}
	n := note{Message: message}
	if err := json.Unmarshal(text, &n); err != nil {
		return fmt.Errorf("garbled message from the peer: %w", err)
	}
	if n.Error != "" {
		return fmt.Errorf("%w: %s", errGaveUp, n.Error)
	}
	return nil
}

// HearRequest is Hear for what a peer owes as soon as it has connected. It waits no
// longer than the connection's timeout.
func (s *Session) HearRequest(ctx context.Context, message any) error {
	limited, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	err := s.Hear(limited, message)
	if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("the peer asked for nothing within %v", s.timeout)
	}
	return err
}

// end closes a connection whose work has returned err, so that both ends can
// name the cause: it tells the peer of this end's failure, or returns the peer's
// in place of a bare disconnection.
func (s *Session) end(err error) error {
	defer s.Conn.Close()
	if err == nil || errors.Is(err, errGaveUp) {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if s.Conn.Err() == nil {
		reason := err.Error()
		if errors.Is(err, context.Canceled) {
			reason = "interrupted"
		}
		s.tell(ctx, note{Error: reason[:min(len(reason), maxReason)]})
		return err
	}
	for errors.Is(err, peerlane.ErrDisconnected) {
		if last := s.Hear(ctx, nil); errors.Is(last, errGaveUp) {
			return last
		} else if last != nil {
			break
		}
	}
	return err
}
