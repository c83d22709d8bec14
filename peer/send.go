package peer

import (
	"context"
	"fmt"
	"io"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/bulk"
)

// readStep is how far the drive gets ahead before the NIC may follow.
const readStep = 32 << 20

// Send reads a file or block device into a buffer of its size, and moves it to a
// peer that runs [Receive]. It succeeds only once that peer has said that all
// arrived, that the hashes match if asked for, and that any copy it saves is durable.
//
// Whatever can fail without the peer is done before meet is called.
func Send(ctx context.Context, m *peerlane.Manager, meet Meet, path string, o Options) (r *Result, err error) {
	var whole peerlane.Request
	if whole.File, err = m.Open(path); err != nil {
		return nil, err
	}
	defer whole.File.Close()
	if whole.Length, err = whole.File.Size(); err != nil {
		return nil, err
	}
	if whole.Buffer, err = bulk.Alloc(ctx, m, o.Conn.GPU, whole.Length); err != nil {
		return nil, err
	}
	defer whole.Buffer.Close()
	if _, _, err := m.Plan(ctx, whole); err != nil {
		return nil, err
	}

	err = Converse(ctx, m, meet, o.Conn, func(s *Session) error {
		terms := offer{Bytes: whole.Length, SHA256: o.SHA256}
		if err := s.Tell(ctx, terms); err != nil {
			return err
		}
		region, err := s.Conn.Register(ctx, whole.Buffer, nil)
		if err != nil {
			return err
		}
		if err := s.Hear(ctx, &terms); err != nil {
			return err
		}
		// The receiver may ask for a hash, but not call ours off.
		terms.SHA256 = terms.SHA256 || o.SHA256
		r = newResult(s, region, whole.Buffer)
		if err := r.stream(ctx, m, s.Conn, region, whole, o.Progress.Begin("send", whole.Length)); err != nil {
			return err
		}
		if err := region.Close(); err != nil {
			return err
		}
		if err := r.hash(ctx, whole.Buffer, terms, o.Progress); err != nil {
			return err
		}
		return r.conclude(ctx, s)
	})
	if err != nil {
		return nil, err
	}
	return r, nil
}

// stream sends what has been read while the drive reads on.
func (r *Result) stream(ctx context.Context, m *peerlane.Manager, conn *peerlane.Conn, region *peerlane.Region, whole peerlane.Request, advance func(int64)) error {
	// A failed read does not cancel the range that is being sent: that would end the
	// connection before the peer could be told why.
	var reader errgroup.Group
	defer reader.Wait()
	reading, stop := context.WithCancel(ctx)
	defer stop()

	start := time.Now()
	ends := make(chan int64, whole.Length/readStep+1)
	reader.Go(func() (err error) {
		defer close(ends)
		r.Load, err = readInOrder(reading, m, whole, ends)
		return err
	})
	var sent peerlane.Summary
	for end := range ends {
		for len(ends) > 0 {
			end = <-ends
		}
		result, err := conn.SendRange(ctx, peerlane.Range{Region: region, Offset: sent.Bytes, Length: end - sent.Bytes, Progress: bySteps(advance)})
		if err != nil {
			return err
		}
		sent.Add(result)
	}
	r.Report = bulk.NewReport(sent, time.Since(start))
	return reader.Wait()
}

// readInOrder says after each step how much of the file is in the buffer.
func readInOrder(ctx context.Context, m *peerlane.Manager, whole peerlane.Request, ends chan<- int64) (*bulk.FileReport, error) {
	start := time.Now()
	var read peerlane.Summary
	for step := whole; read.Bytes < whole.Length; ends <- read.Bytes {
		step.FileOffset, step.BufferOffset, step.Length = read.Bytes, read.Bytes, min(readStep, whole.Length-read.Bytes)
		result, err := m.Read(ctx, step)
		if err == io.EOF {
			return nil, fmt.Errorf("%s shrank while it was read: %w", whole.File.Name(), io.ErrUnexpectedEOF)
		} else if err != nil {
			return nil, err
		}
		read.Add(result)
	}
	return &bulk.FileReport{Path: whole.File.Name(), Report: bulk.NewReport(read, time.Since(start))}, nil
}

// conclude waits for the receiver's word that it has all.
func (r *Result) conclude(ctx context.Context, s *Session) error {
	if err := s.Tell(ctx, digest{r.SHA256}); err != nil {
		return err
	}
	r.Receiver = new(Receipt)
	if err := s.Hear(ctx, r.Receiver); err != nil {
		return err
	}
	if r.Receiver.Bytes != r.Bytes {
		return fmt.Errorf("the receiver has %d bytes of %d", r.Receiver.Bytes, r.Bytes)
	}
	return nil
}
