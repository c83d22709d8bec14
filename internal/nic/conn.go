package nic

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"sync"
	"time"

	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/lifetime"
	"github.com/peerlane/peerlane/internal/memory"
	"github.com/peerlane/peerlane/internal/verbs"
	"github.com/peerlane/peerlane/rdma"
)

// ErrDisconnected matches the end of a connection, other than by its own Close.
var ErrDisconnected = errors.New("the RDMA connection has ended")

var errConnClosed = fmt.Errorf("connection: %w", fs.ErrClosed)

const (
	MaxQueuePairs = 64
	MaxNote       = 4096

	maxNotes          = 256
	maxConnDepth      = 4096
	defaultQueuePairs = 2
	defaultConnDepth  = 128
	defaultTimeout    = 10 * time.Second
	leastTimeout      = 4 * beatEvery
)

// ConnOptions override what a connection would choose.
type ConnOptions struct {
	GPU                     int
	NIC                     string
	Port, MTU, TrafficClass int
	GIDIndex                *int
	QueuePairs, Depth       int
	Timeout                 time.Duration
	Notify                  func()
}

func (o *ConnOptions) check() error {
	for _, field := range []struct {
		name        string
		value, most int
	}{
		{"port", o.Port, 255}, {"GID index", *cmp.Or(o.GIDIndex, new(int)), 255}, {"traffic class", o.TrafficClass, 255},
		{"number of queue pairs", o.QueuePairs, MaxQueuePairs}, {"depth", o.Depth, maxConnDepth},
	} {
		if field.value < 0 || field.value > field.most {
			return fmt.Errorf("%w: the %s is %d, not between 0 and %d", fs.ErrInvalid, field.name, field.value, field.most)
		}
	}
	if o.MTU != 0 && !validMTU(o.MTU) {
		return fmt.Errorf("%w: the MTU is %d, not 256, 512, 1024, 2048 or 4096", fs.ErrInvalid, o.MTU)
	}
	if o.Timeout != 0 && o.Timeout < leastTimeout {
		return fmt.Errorf("%w: the timeout is %v, and the least is %v", fs.ErrInvalid, o.Timeout, leastTimeout)
	}
	return nil
}

// Conn is a reliable connection: some queue pairs that work is spread over, one
// more for the sends and immediates that must keep their order, and the control
// stream.
//
// Requests wait in lines, are cut into pieces as the queues have room, and end
// when their last piece is retired. Whoever holds the mutex may take a step of
// this work. Callers that wait do so themselves, which is quickest; the
// attendant does it while they sleep or are elsewhere.
type Conn struct {
	Path       rdma.Path
	QueuePairs int

	engine       *Engine
	control      *control
	nic          *nic
	peer         *endpoint
	trafficClass int
	rings        connRings
	pulse        pulse // takePulse's alone
	maxMessage   int64
	notify       func()
	regions      lifetime.Set[*Region]

	// using is held to read by calls that need the NIC outside the mutex.
	using        sync.RWMutex
	goroutines   sync.WaitGroup
	ended        chan struct{}     // closed when err is set
	deaf         chan struct{}     // closed when the control stream is no longer read
	kick         completion.Signal // for the attendant
	notes        chan []byte
	offers       chan int64
	sendTurn     completion.Signal
	receiveTurn  completion.Signal
	closing      lifetime.Once
	releaseError error

	mutex       sync.Mutex
	err         error
	stopped     bool // the queue pairs are gone and every request has ended
	completions *verbs.CompletionQueue
	pairs       []*verbs.QueuePair
	queues      []queue // each pair's sends, then its receives
	lines       [lineCount]line
	stations    []*station
	slabs       map[*memory.Slab]*slabMemory
	flying      int // pieces in queues
	bouncing    int // those with a slab
	copying     int // those that the GPU is copying
	outstanding int
	done, spare errandList
	news        bool // something has happened that a waiter may want
	spinners    int
	sleepers    completion.Sleepers
	outgoing    *errand // the range being sent
	totals      completion.Totals
	polled      [verbs.PostLimit]verbs.Completion
	work        [verbs.PostLimit]verbs.Work
}

// Connect makes a connection with the peer at the other end of a stream, which it takes over.
func (r *Engine) Connect(ctx context.Context, stream net.Conn, o ConnOptions) (*Conn, error) {
	if stream == nil {
		return nil, fmt.Errorf("%w: no control stream", fs.ErrInvalid)
	}
	o.TrafficClass = cmp.Or(o.TrafficClass, r.TrafficClass)
	c := &Conn{
		engine: r, control: newControl(stream, max(cmp.Or(o.Timeout, defaultTimeout), leastTimeout)), notify: o.Notify,
		regions: lifetime.NewSet[*Region](r.Scope), slabs: map[*memory.Slab]*slabMemory{},
		ended: make(chan struct{}), deaf: make(chan struct{}), kick: make(completion.Signal, 1),
		notes: make(chan []byte, maxNotes), offers: make(chan int64, 1), sendTurn: make(completion.Signal, 1), receiveTurn: make(completion.Signal, 1),
		rings: newConnRings(), trafficClass: o.TrafficClass,
	}
	err := r.Scope.Run(ctx, func(ctx context.Context) error { return c.handshake(ctx, o) })
	if err != nil {
		_ = c.release()
		c.control.leave(err, c.control.discard())
		return nil, err
	}
	c.goroutines.Go(c.listen)
	c.goroutines.Go(c.beat)
	c.goroutines.Go(c.attend)
	if c.Path.Software {
		c.goroutines.Go(c.takePulse)
	}
	r.Ledger.Open(c)
	if err := r.conns.Add(c); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

// listen reads the control stream until the peer leaves or fails.
func (c *Conn) listen() {
	defer close(c.deaf)
	for {
		kind, body, err := c.control.read(time.Now().Add(c.control.timeout))
		if err == nil {
			err = c.heed(kind, body)
		}
		if err != nil {
			c.end(err)
			return
		}
	}
}

func (c *Conn) heed(kind frameKind, body []byte) error {
	switch {
	case kind == frameBeat:
		return nil
	case kind == frameNote && len(body) <= MaxNote:
		select {
		case c.notes <- bytes.Clone(body):
			return nil
		default:
			return fmt.Errorf("%w: more than %d notes were told and not heard", ErrDisconnected, maxNotes)
		}
	case kind >= frameOffer && kind <= frameArrived && len(body) == 8:
		return c.heedRange(kind, int64(binary.BigEndian.Uint64(body)))
	case kind == frameRing:
		return c.rings.heedRound(body)
	case kind == frameRingClosed && len(body) == 8:
		c.rings.heedClosed(int64(binary.BigEndian.Uint64(body)))
		return nil
	}
	return breach("a frame of kind %d and %d bytes", kind, len(body))
}

// beat shows the peer that this end lives, and in the end takes its leave.
func (c *Conn) beat() {
	ticker := time.NewTicker(beatEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			// A stream that cannot be written soon cannot be read, or the peer gives up.
			_ = c.control.write(frameBeat, nil)
		case <-c.ended:
			cause := c.Err()
			if cause == errConnClosed || cause == errPeerClosed {
				cause = nil
			}
			c.control.leave(cause, c.deaf)
			return
		}
	}
}

// Tell sends a note.
func (c *Conn) Tell(ctx context.Context, note []byte) error {
	if len(note) > MaxNote {
		return fmt.Errorf("%w: a note of %d bytes, and the most is %d", fs.ErrInvalid, len(note), MaxNote)
	}
	if err := cmp.Or(ctx.Err(), c.Err()); err != nil {
		return err
	}
	return c.said(c.control.write(frameNote, note))
}

// said ends the connection if a frame could not be written. What the peer said
// before it left explains that best, so the reader has a moment to find it.
func (c *Conn) said(err error) error {
	if err == nil {
		return nil
	}
	select {
	case <-c.ended:
	case <-time.After(parting):
	}
	return c.end(err)
}

// Hear waits for a note.
func (c *Conn) Hear(ctx context.Context) ([]byte, error) {
	var note []byte
	select {
	case note = <-c.notes:
	case <-ctx.Done():
		select {
		case note = <-c.notes:
		default:
			return nil, ctx.Err()
		}
	case <-c.ended:
		select {
		case note = <-c.notes:
		default:
			return nil, c.Err()
		}
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.soilExposed()
	return note, c.flush()
}

// Err returns why the connection has ended, or nil.
func (c *Conn) Err() error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.err
}

// end stops the connection, and returns the first cause that there was.
func (c *Conn) end(cause error) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.fail(cause)
	c.step()
	return c.err
}

// Close ends the connection and releases all that it has.
func (c *Conn) Close() error {
	return c.closing.Close(func() error {
		defer c.engine.conns.Remove(c)
		defer c.engine.Ledger.Retire(c)
		_ = c.end(errConnClosed)
		// A beat may be stuck in a stream that nobody reads.
		defer time.AfterFunc(parting, func() { c.control.Close() }).Stop()
		c.goroutines.Wait()
		c.using.Lock()
		defer c.using.Unlock()
		return c.release()
	})
}

// AddTotals makes the connection a [completion.Source].
func (c *Conn) AddTotals(to *completion.Totals) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	to.Add(&c.totals)
}

// release frees whatever has been made, once no request is left.
func (c *Conn) release() error {
	c.mutex.Lock()
	c.closePairs()
	errs := []error{c.releaseError, c.closeStations(), c.pulse.close()}
	c.mutex.Unlock()
	for _, g := range c.regions.Members(nil) {
		errs = append(errs, g.close())
	}
	if c.completions != nil {
		errs = append(errs, c.completions.Close())
	}
	if c.nic != nil {
		errs = append(errs, c.nic.close())
	}
	return errors.Join(errs...)
}
