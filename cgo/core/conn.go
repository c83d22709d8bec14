package main

// #include "call.h"
import "C"

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/peerlane/peerlane"
)

type conn struct {
	*peerlane.Conn
	collector
	owner *manager

	posting  sync.Mutex
	messages []peerlane.Message

	done [collectAtOnce]peerlane.MessageCompletion

	// kept holds the notes that were too long for those who heard them.
	keeping sync.Mutex
	kept    [][]byte
}

func connect(c *call, m *manager) error {
	options, err := connOptions(c.in)
	if err != nil {
		return err
	}
	control, err := adoptSocket(int(c.number))
	if err != nil {
		return err
	}
	h := conns.newHandle()
	n := &conn{collector: collector{bell: bell{futex: m.futex(h), fd: -1}}, owner: m}
	options.Notify = n.bell.ring
	err = startJob(c, m, func(ctx context.Context, j *job) (err error) {
		if n.Conn, err = m.Connect(ctx, control, options); err != nil {
			return err
		}
		j.deliver = func(c *call) error { c.handle = h; return nil }
		return conns.add(h, n, m)
	})
	if err != nil {
		control.Close()
	}
	return err
}

func describeConn(c *call, n *conn) error {
	path := at[C.struct_peerlane_path](c.out)
	putPath(path, n.Path())
	path.queue_pairs = C.uint32_t(n.QueuePairs())
	return nil
}

func tell(c *call, n *conn) error {
	note := bytes.Clone(array[byte](c.in, int(c.count)))
	return startJob(c, n.owner, func(ctx context.Context, _ *job) error { return n.Tell(ctx, note) })
}

func hear(c *call, n *conn) error {
	return startJob(c, n.owner, func(ctx context.Context, j *job) error {
		note, err := n.nextNote(ctx)
		if err != nil {
			return err
		}
		j.deliver = func(c *call) error {
			if c.count = C.uint64_t(len(note)); c.count > c.position {
				n.keep(note)
				return fmt.Errorf("%w: the note has %d bytes, and there is room for %d", peerlane.ErrInvalid, c.count, c.position)
			}
			copy(array[byte](c.out, len(note)), note)
			return nil
		}
		return nil
	})
}

func (n *conn) keep(note []byte) {
	n.keeping.Lock()
	defer n.keeping.Unlock()
	n.kept = slices.Insert(n.kept, 0, note)
}

func (n *conn) nextNote(ctx context.Context) ([]byte, error) {
	n.keeping.Lock()
	if len(n.kept) == 0 {
		n.keeping.Unlock()
		return n.Hear(ctx)
	}
	defer n.keeping.Unlock()
	note := n.kept[0]
	n.kept = n.kept[1:]
	return note, nil
}

func (n *conn) Close() error {
	defer n.bell.close()
	defer regions.removeWhere(func(e entry[region]) bool { return e.object.conn == n })
	var err error
	for _, r := range rings.removeWhere(func(e entry[*ring]) bool { return e.object.conn == n }) {
		err = errors.Join(err, r.Close())
	}
	return errors.Join(err, n.Conn.Close())
}
