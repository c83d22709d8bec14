package nic

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"sync"
	"time"

	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/ring"
)

var errPeerClosedRing = fmt.Errorf("%w: the peer closed its end of the ring", ErrDisconnected)

// ringRound is one end's part in a round of opening a ring. There are three:
// the shapes, the endpoints, and that both are connected. Later versions may add fields.
type ringRound struct {
	// Problem ends the opening, and leaves the connection as it was.
	Problem     string       `json:"problem"`
	Sender      bool         `json:"sender"`
	Shape       ring.Shape   `json:"shape"`
	WhyReliable string       `json:"why_reliable"`
	Endpoint    RingEndpoint `json:"endpoint"`
}

// connRings is a connection's part in the rings that are opened over it.
type connRings struct {
	turn   completion.Signal // held while one is opened
	begun  int64             // guarded by turn; the same at both ends
	rounds chan ringRound
	// gone maps a ring's number to the signal that the peer has closed it.
	gone *sync.Map
}

func newConnRings() connRings {
	// The peer can be one round ahead of the one that is not yet taken.
	return connRings{turn: make(completion.Signal, 1), rounds: make(chan ringRound, 2), gone: &sync.Map{}}
}

func (r *connRings) heedRound(body []byte) error {
	var round ringRound
	if err := json.Unmarshal(body, &round); err != nil {
		return breach("%s", printable([]byte(err.Error())))
	}
	select {
	case r.rounds <- round:
		return nil
	default:
		return breach("it opens a ring without waiting for answers")
	}
}

func (r *connRings) heedClosed(number int64) {
	if gone, ok := r.gone.Load(number); ok {
		gone.(completion.Signal).Wake()
	}
}

// ringRound says ours, or what went wrong, and hears the peer's.
func (c *Conn) ringRound(ctx context.Context, ours ringRound, problem error) (theirs ringRound, err error) {
	if problem != nil {
		ours = ringRound{Problem: printable([]byte(problem.Error()))}
	}
	body, err := json.Marshal(ours)
	if err == nil {
		err = c.said(c.control.write(frameRing, body))
	}
	if err != nil {
		return theirs, cmp.Or(problem, err)
	}
	select {
	case theirs = <-c.rings.rounds:
		if theirs.Problem != "" {
			err = fmt.Errorf("the peer cannot open its end of the ring: %s", printable([]byte(theirs.Problem)))
		}
	case <-c.ended:
		err = c.Err()
	case <-ctx.Done():
		// The ends would no longer agree on whose turn it is.
		err = ctx.Err()
		_ = c.end(fmt.Errorf("%w: opening a ring was cancelled", ErrDisconnected))
	}
	return theirs, cmp.Or(problem, err)
}

// over makes an end on a connection's NIC, and joins it to the one that the peer is making.
func (e *RingEnd) over(ctx context.Context, c *Conn) error {
	select {
	case c.rings.turn <- struct{}{}:
		defer func() { <-c.rings.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := c.Err(); err != nil {
		return err
	}
	number, gone := c.rings.begun, make(completion.Signal, 1)
	c.rings.begun++
	c.rings.gone.Store(number, gone)
	e.undo = append(e.undo, func() error { c.rings.gone.Delete(number); return nil })

	if e.Link.TrafficClass = c.trafficClass; e.Reliable {
		e.WhyReliable = "the options ask for it"
	}
	err := e.check()
	if err == nil {
		at := *c.nic.endpoint
		at.Global, at.MaxMessage = at.Global || c.peer.Global, c.maxMessage
		err = e.equip(ctx, at)
	}
	theirs, err := c.ringRound(ctx, ringRound{Sender: e.sender, Shape: e.Shape, WhyReliable: e.WhyReliable}, err)
	if err != nil {
		return err
	}
	var own RingEndpoint
	if err = e.agree(theirs); err == nil {
		if err = e.role.build(ctx); err == nil {
			own = e.Endpoint()
		}
	}
	if theirs, err = c.ringRound(ctx, ringRound{Endpoint: own}, err); err != nil {
		return err
	}
	// The ring goes where the connection does, whatever the peer says now.
	theirs.Endpoint.GID, theirs.Endpoint.LID = c.peer.GID, c.peer.LID
	if _, err = c.ringRound(ctx, ringRound{}, e.Connect(theirs.Endpoint)); err != nil {
		return err
	}
	go e.watch(c, number, gone)
	return nil
}

func (e *RingEnd) agree(theirs ringRound) error {
	switch {
	case theirs.Sender == e.sender:
		return fmt.Errorf("%w: one end must open the ring, and the other its sender", fs.ErrInvalid)
	case theirs.Shape != e.Shape:
		return fmt.Errorf("%w: this end has %v, and the peer %v", fs.ErrInvalid, e.Shape, theirs.Shape)
	case theirs.WhyReliable == "" || e.WhyReliable != "":
		return nil
	}
	e.WhyReliable = "at the peer, " + printable([]byte(theirs.WhyReliable))
	if err := e.closePair(); err != nil {
		return err
	}
	return e.makePair()
}

// watch ties an end's life to the peer's, of which an unreliable queue pair tells nothing.
func (e *RingEnd) watch(c *Conn, number int64, gone completion.Signal) {
	cause := errPeerClosedRing
	select {
	case <-e.ended:
		if c.Err() == nil {
			_ = c.control.writeNumber(frameRingClosed, number)
		}
		return
	case <-c.ended:
		cause = c.Err()
	case <-gone:
	}
	if cause == errPeerClosed || cause == errPeerClosedRing {
		// Its goodbye may have overtaken its last packets.
		select {
		case <-e.ended:
		case <-time.After(drainFor):
		}
	}
	e.mutex.Lock()
	defer e.mutex.Unlock()
	for e.step() && e.sender {
	}
	if e.err == nil {
		e.fail(cause)
		// Messages can still be taken, so hear of what overwrote any before the halt.
		_, _ = e.role.Step()
	}
}
