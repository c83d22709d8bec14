package nic

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"time"

	"github.com/peerlane/peerlane/internal/completion"
)

// idleRounds is how many idle rounds a waiter polls between offers of its processor.
const idleRounds = 64

// Everything here needs the end's mutex.

// fail stops the end, and keeps the first cause.
func (e *RingEnd) fail(cause error) {
	if e.err != nil {
		return
	}
	e.err = cause
	e.role.stop()
	if e.pair != nil {
		_ = e.pair.Halt() // Close destroys it in any case
	}
	close(e.ended)
	e.sleepers.Wake()
}

// failOn ends the ring if work on the NIC has failed.
func (e *RingEnd) failOn(err error) {
	if err != nil && e.err == nil {
		e.fail(cmp.Or(e.nic.portDown(), fmt.Errorf("%w: the ring failed on %s: %w", ErrDisconnected, e.nic.NIC, err)))
	}
}

// usable returns why no work can be done, or nil.
func (e *RingEnd) usable() error {
	if e.err == nil && !e.connected {
		return errRingApart
	}
	return e.err
}

func (e *RingEnd) step() (progress bool) {
	if e.usable() != nil {
		return false
	}
	progress, err := e.role.Step()
	if e.failOn(err); progress {
		e.sleepers.Wake()
	}
	return progress
}

// await works until ready reports true, ctx ends or the end stops. It lets go of the mutex meanwhile.
func (e *RingEnd) await(ctx context.Context, ready func() bool) error {
	var idleSince time.Duration
	armed := false
	for idle := 1; ; idle++ {
		if e.step() {
			idle, armed = 0, false
		}
		if ready() {
			return nil
		}
		if err := cmp.Or(e.usable(), ctx.Err()); err != nil {
			return err
		}
		if idle == 1 {
			idleSince = completion.Now()
		}
		switch {
		case idle == 0 || e.Spin < 0 || completion.Now()-idleSince < e.Spin:
			e.mutex.Unlock()
			if idle%idleRounds == idleRounds-1 {
				runtime.Gosched()
			}
			e.mutex.Lock()
		case e.role.restless():
			e.mutex.Unlock()
			nap()
			e.mutex.Lock()
		case !armed:
			// What came just before arming brings no event, so there is one more step.
			e.failOn(e.completions.Arm())
			armed = true
			continue
		default:
			e.sleepers.Sleep(ctx, &e.mutex)
		}
		armed = false
	}
}

// gather calls take for up to room things, and with wait, works until there is
// one. What came before the end stopped is still handed over.
func (e *RingEnd) gather(ctx context.Context, wait bool, room int, take func(i int) bool) (n int, err error) {
	err = e.await(ctx, func() bool {
		for n < room && !e.released && take(n) {
			n++
		}
		return n > 0 || (!wait || room == 0) && e.usable() == nil
	})
	return n, err
}
