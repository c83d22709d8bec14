package bench

import (
	"context"
	"errors"
	"fmt"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/bulk"
	"github.com/peerlane/peerlane/peer"
)

// end is one end of a benchmark.
type end struct {
	workload
	manager *peerlane.Manager
	gpu     int
	session *peer.Session
	conn    *peerlane.Conn // the session's
	buffer  *peerlane.Buffer
	region  *peerlane.Region
	// message is what this end starts, again and again.
	message peerlane.Message
	posts   []peerlane.Message
	done    []peerlane.MessageCompletion
	// inFlight counts the messages under way, but not the receives.
	inFlight int
	summary  peerlane.Summary
	result   RDMAResult
}

// atEnd connects, does one end's part, and makes the result.
func atEnd(ctx context.Context, m *peerlane.Manager, meet peer.Meet, o peerlane.ConnOptions, part func(*end) (score, error)) (*RDMAResult, error) {
	e := &end{manager: m, gpu: o.GPU}
	var s score
	err := peer.Converse(ctx, m, meet, o, func(session *peer.Session) (err error) {
		e.session, e.conn = session, session.Conn
		s, err = part(e)
		return err
	})
	if e.buffer != nil {
		e.buffer.Close()
	}
	if err != nil {
		return nil, err
	}
	if s.Messages <= 0 || s.Seconds <= 0 {
		return nil, errors.New("the client measured nothing")
	}
	r := e.result
	r.Op, r.Size, r.Depth, r.Halved = e.Op, e.Size, e.Depth, e.echoed()
	r.Messages, r.Bytes, r.Seconds, r.Latency = s.Messages, s.Messages*e.Size, s.Seconds, s.Latency
	r.BytesPerSecond, r.MessagesPerSecond = float64(r.Bytes)/r.Seconds, float64(r.Messages)/r.Seconds
	moved := bulk.NewReport(e.summary, 0)
	r.Routes, r.Reasons, r.StepDowns = moved.Routes, moved.Reasons, moved.StepDowns
	return &r, nil
}

// prepare registers a buffer, open to the peer only as far as the work needs,
// and swaps keys. Messages leave from its start and arrive at its end.
func (e *end) prepare(ctx context.Context, w workload, server bool) (err error) {
	e.workload = w
	length := w.Size
	if w.echoed() {
		length = arrivalOffset(w.Size) + w.Size
	}
	if e.gpu >= 0 {
		e.result.GPU = new(e.gpu)
	}
	if e.buffer, err = allocate(ctx, e.manager, e.gpu, length); err != nil {
		return err
	}
	var options peerlane.RegionOptions
	if w.Op == "write" && (server || w.Latency) {
		options.Access = peerlane.RemoteWrite
	} else if w.Op == "read" && server {
		options.Access = peerlane.RemoteRead
	}
	if e.region, err = e.conn.Register(ctx, e.buffer, &options); err != nil {
		if options.Access != 0 && errors.Is(err, peerlane.ErrNoPeerToPeer) && e.manager.Policy() != peerlane.PolicyP2P {
			err = fmt.Errorf("%w; sends work by every route", err)
		}
		return err
	}
	e.result.Path, e.result.QueuePairs = e.conn.Path(), e.conn.QueuePairs()
	e.result.Registration, e.result.RegistrationReasons = e.region.Means(), append([]peerlane.Reason{}, e.region.Reasons()...)

	e.message = peerlane.Message{Op: ops[w.Op], Region: e.region, Length: w.Size, RemoteOffset: length - w.Size}
	if err := e.arm(server); err != nil {
		return err
	}
	var ours peerlane.RemoteRegion
	if options.Access != 0 {
		if ours, err = e.region.Remote(); err != nil {
			return err
		}
	}
	if err := e.session.Tell(ctx, ours); err != nil {
		return err
	}
	return e.session.Hear(ctx, &e.message.Remote)
}

// arrivalOffset keeps what arrives off the cache lines of what leaves.
func arrivalOffset(size int64) int64 { return (size + 4095) &^ 4095 }

// allocate returns zeros, on a GPU or for -1 in host memory: what a GPU's memory
// held before must not go out on the wire.
func allocate(ctx context.Context, m *peerlane.Manager, gpu int, size int64) (*peerlane.Buffer, error) {
	if gpu < 0 {
		if err := fitsHost(size); err != nil {
			return nil, err
		}
		return m.AllocHost(size)
	}
	b, err := m.Alloc(ctx, gpu, size)
	if err != nil {
		return nil, err
	}
	zeros := make([]byte, min(size, 2<<20))
	for at := int64(0); at < size; at += int64(len(zeros)) {
		if _, err := b.WriteAt(zeros[:min(int64(len(zeros)), size-at)], at); err != nil {
			b.Close()
			return nil, err
		}
	}
	return b, nil
}

// metered records what the process spends on work.
func (e *end) metered(work func() error) (err error) {
	e.result.CPUSeconds, e.result.Allocations = spent(func() { err = work() })
	return err
}

// attribute counts bytes for a server, which sees no completions for most work.
func (e *end) attribute(bytes int64) {
	routes := &e.summary.Routes
	*map[peerlane.Route]*int64{
		peerlane.Direct: &routes.Direct, peerlane.Relay: &routes.Relay, peerlane.Staged: &routes.Staged, peerlane.Host: &routes.Host,
	}[e.region.Route()] = bytes
	e.summary.Reasons = e.result.RegistrationReasons
}
