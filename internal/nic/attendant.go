package nic

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/completion"
)

const (
	// spinFor is how long a waiter polls before it sleeps. Sleeping costs an
	// interrupt and some thread wake-ups, which is many round trips of a real NIC.
	spinFor = 200 * time.Microsecond
	// drainFor bounds each wait for the completions of a connection that is ending.
	drainFor = 200 * time.Millisecond
)

// nap passes a moment where no event can be waited for. Go's own timers would make it a millisecond.
func nap() { _ = unix.Nanosleep(&unix.Timespec{Nsec: 20_000}, nil) }

// Everything below but attend needs the connection's mutex.

// fail records why the connection ends. The next publish stops it.
func (c *Conn) fail(cause error) {
	if c.err == nil {
		c.err = cause
		close(c.ended)
	}
}

// step does all that can be done without waiting, and reports whether anything had ended.
func (c *Conn) step() (progress bool) {
	if c.stopped {
		return false
	}
	progress = c.gather()
	c.issue()
	c.publish()
	return progress
}

// gather takes in what the NIC and the GPUs have finished.
func (c *Conn) gather() (progress bool) {
	if c.flying == 0 {
		return false
	}
	n, err := c.completions.Poll(c.polled[:])
	if err != nil {
		c.fail(fmt.Errorf("%w: %w", ErrDisconnected, err))
	}
	for i := range n {
		c.complete(&c.polled[i])
	}
	if progress = c.copying > 0 && c.finishCopies(false) || n > 0; progress {
		c.retire()
	}
	return progress
}

// publish tells those who wait of what has happened.
func (c *Conn) publish() {
	ending := c.err != nil && !c.stopped
	if ending {
		c.stop()
	}
	if c.news || ending {
		c.news = false
		c.sleepers.Wake()
		if c.notify != nil && (c.done.first != nil || ending) {
			c.notify()
		}
	}
}

// stop takes everything from the NIC, and only then ends the requests.
func (c *Conn) stop() {
	if c.err == errPeerClosed {
		// Its goodbye may have overtaken its last acknowledgements.
		c.drain(false)
	}
	for _, p := range c.pairs {
		_ = p.Halt() // destroying it does as much, but loses the completions
	}
	c.drain(true)
	c.closePairs()
	c.finishCopies(true)
	for i := range c.queues {
		for q := &c.queues[i]; q.completed < q.cut; q.completed++ {
			q.at(q.completed).err = c.err
		}
	}
	c.retire()
	c.finishCopies(true)
	c.retire()
	for i := range c.lines {
		l := &c.lines[i]
		for l.first != nil {
			e := l.pop()
			e.waiting, e.result.Err = false, c.err
			c.finish(e, completion.Now())
		}
		for _, b := range l.bounces {
			b.Pool.Withdraw(b)
		}
	}
	c.stopped = true
}

// drain waits a bounded time for the NIC to complete its sends, or with receives, everything.
func (c *Conn) drain(receives bool) {
	for start := completion.Now(); completion.Now()-start < drainFor; {
		if !slices.ContainsFunc(c.queues, func(q queue) bool { return q.completed < q.posted && (receives || !q.receives()) }) {
			return
		}
		if !c.gather() {
			nap()
		}
	}
}

// neglected reports whether there is work that no caller is seeing to, and that
// cannot wait until one does.
func (c *Conn) neglected() bool {
	if c.spinners > 0 || c.stopped {
		return false
	}
	for i := range c.lines {
		if c.lines[i].first != nil {
			return true
		}
	}
	return c.bouncing > 0 || c.flying > 0 && (c.notify != nil || c.sleepers.Any())
}

func (c *Conn) handOver() {
	if c.neglected() {
		c.kick.Wake()
	}
}

// await returns once ready does, or ctx has ended. It lets go of the mutex meanwhile.
func (c *Conn) await(ctx context.Context, ready func() bool) error {
	if ready() {
		return nil
	}
	c.spinners++
	c.step()
	for start, round := completion.Now(), 1; !ready() && completion.Now()-start < spinFor; round++ {
		c.mutex.Unlock()
		if round%16 == 0 {
			runtime.Gosched() // to whoever the unlocking woke
		}
		c.mutex.Lock()
		c.step()
	}
	c.spinners--
	if ready() {
		c.handOver()
		return nil
	}

	c.kick.Wake() // the attendant finds this caller asleep
	for !ready() {
		if err := ctx.Err(); err != nil {
			return err
		}
		c.sleepers.Sleep(ctx, &c.mutex)
	}
	return nil
}

// attend works for the connection whenever it is neglected, until it ends.
func (c *Conn) attend() {
	for {
		select {
		case <-c.kick:
		case <-c.ended:
			return
		}
		for c.tend() {
		}
	}
}

// tend takes a step, and reports whether to take another without a kick.
func (c *Conn) tend() (again bool) {
	c.mutex.Lock()
	if c.neglected() {
		if again = c.step(); !again && c.copying == 0 && !c.stopped {
			if err := c.completions.Arm(); err != nil {
				c.fail(fmt.Errorf("%w: %w", ErrDisconnected, err))
			}
			// What came just before arming brings no kick. After any progress, arm anew.
			again = c.step()
		}
	}
	copying := c.copying > 0 && c.spinners == 0
	c.mutex.Unlock()
	if copying && !again {
		nap()
	}
	return again || copying
}
