package nic

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/peerlane/peerlane/internal/verbs"
)

// pulse finds out for Soft-RoCE that the peer's NIC has stopped answering.
//
// Soft-RoCE takes the most retries that can be asked for to mean no limit. With
// fewer it gives up on long requests under light loss, since it counts every
// lost packet between two acknowledgements. So requests keep no limit, and a
// queue pair that has one carries single empty writes beside them.
type pulse struct {
	completions *verbs.CompletionQueue
	pair        *verbs.QueuePair
	owed        bool
	// What C is given would be allocated anew for each beat.
	work [1]verbs.Work
	done [1]verbs.Completion
}

func (p *pulse) open(n *nic) (err error) {
	if p.completions, err = n.device.NewCompletionQueue(1); err == nil {
		p.pair, err = n.domain.NewQueuePair(p.completions, 1)
	}
	return err
}

// take looks for the last write's answer, and with busy, then makes another.
func (p *pulse) take(busy bool) (err error) {
	if p.owed {
		var n int
		if n, err = p.completions.Poll(p.done[:]); n > 0 {
			p.owed, err = false, p.done[0].Err()
		}
	}
	if err == nil && !p.owed && busy {
		p.owed, p.work[0] = true, verbs.Work{Opcode: verbs.Write, Flags: verbs.Signaled}
		_, err = p.pair.Post(p.work[:], false)
	}
	if err != nil {
		return fmt.Errorf("%w: a test of the link failed: %w", ErrDisconnected, err)
	}
	return nil
}

// takePulse tests the link whenever the NIC has work, until the connection ends.
func (c *Conn) takePulse() {
	ticker := time.NewTicker(beatEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-c.ended:
			return
		}
		c.mutex.Lock()
		busy := c.flying > 0
		c.mutex.Unlock()
		if err := c.pulse.take(busy); err != nil {
			_ = c.end(cmp.Or(c.nic.portDown(), err))
		}
	}
}

func (p *pulse) close() (err error) {
	if p.pair != nil {
		err = p.pair.Close()
	}
	if p.completions != nil {
		err = errors.Join(err, p.completions.Close())
	}
	return err
}
