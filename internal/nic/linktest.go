package nic

import (
	"time"

	"github.com/peerlane/peerlane/internal/lifetime"
	"github.com/peerlane/peerlane/internal/verbs"
)

// linkTest finds out for Soft-RoCE that the peer's NIC has stopped answering.
//
// Soft-RoCE takes the most retries that can be asked for to mean no limit. With
// fewer it gives up on long requests under light loss, since it counts every
// lost packet between two acknowledgements. So requests keep no limit, and a
// queue pair that has one carries single empty writes beside them.
type linkTest struct {
	completions *verbs.CompletionQueue
	pair        *verbs.QueuePair
}

func (t *linkTest) open(d *Device, cleanups *lifetime.Cleanups) (err error) {
	if t.completions, err = d.Verbs.NewCompletionQueue(1); err != nil {
		return err
	}
	cleanups.Add(t.completions.Close)
	if t.pair, err = d.Domain.NewQueuePair(t.completions, 1); err == nil {
		cleanups.Add(t.pair.Close)
	}
	return err
}

// testLink tests the link whenever the NIC has work, until the connection ends.
func (c *Conn) testLink() {
	ticker := time.NewTicker(heartbeatEvery)
	defer ticker.Stop()
	write, done := []verbs.Work{{Opcode: verbs.Write, Flags: verbs.Signaled}}, make([]verbs.Completion, 1)
	for owed := false; ; {
		select {
		case <-ticker.C:
		case <-c.scope.Done():
			return
		}
		c.mutex.Lock()
		busy := c.pairs.active > 0
		c.mutex.Unlock()
		n, err := c.link.completions.Poll(done)
		if n > 0 {
			owed, err = false, done[0].Err()
		}
		if err == nil && !owed && busy {
			owed = true
			_, err = c.link.pair.Post(write, false)
		}
		if err != nil {
			_ = c.end(c.Device.Explain("a test of the link", err))
		}
	}
}
