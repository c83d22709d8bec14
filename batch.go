package peerlane

import (
	"context"
	"fmt"
	"time"

	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/disk"
)

// MaxDepth is the largest [BatchOptions.Depth].
const MaxDepth = 4096

// BatchOptions tune a batch.
type BatchOptions struct {
	// Depth is the most reads and writes in flight on each pair of a file system
	// and a GPU. The default suits the storage: 128 to 512, or fewer if they are large.
	Depth int
	// NoMerge keeps the requests for one file and buffer in their order, and
	// gives each its own reads or writes.
	NoMerge bool
	// Notify, if set, is called from any goroutine when there are new
	// completions. It must return quickly and must not call the batch or the manager.
	Notify func()

	_ struct{}
}

// Completion is the end of one request of a batch.
type Completion struct {
	Tag uint64
	Result
	// Err is what [Manager.Read] or [Manager.Write] would have returned.
	Err error
	// Latency runs from the call that submitted the request.
	Latency time.Duration

	_ struct{}
}

// Batch keeps many requests in flight. Each pair of a file system and a GPU has
// a queue of its own, so a slow drive does not hold up the others.
//
// Requests run and complete in any order. Those of one call that share a file
// and a buffer, and are neighbours in the file, become one read or write; if that
// fails, each is tried by itself. Keep a batch for reuse: once it has grown, it
// allocates nothing.
type Batch struct{ batch *disk.Batch }

// NewBatch returns an empty batch. options may be nil.
func (m *Manager) NewBatch(options *BatchOptions) (*Batch, error) {
	var o BatchOptions
	if options != nil {
		o = *options
	}
	if o.Depth < 0 || o.Depth > MaxDepth {
		return nil, fmt.Errorf("%w: depth %d is not between 1 and %d", ErrInvalid, o.Depth, MaxDepth)
	}
	b, err := m.disk.NewBatch(disk.BatchOptions{Depth: o.Depth, NoMerge: o.NoMerge, Notify: o.Notify})
	if err != nil {
		return nil, err
	}
	return &Batch{b}, nil
}

// Read starts reads, which ctx can cancel until they complete. It returns once any
// proof has run and, for [AfterEarlierWork], that work has ended. It does not keep requests.
// It fails only if the batch is closed; otherwise each request, good or bad,
// gets exactly one completion.
func (b *Batch) Read(ctx context.Context, requests []Request) error {
	return b.submit(ctx, false, requests)
}

// Write starts writes, as Read starts reads.
func (b *Batch) Write(ctx context.Context, requests []Request) error {
	return b.submit(ctx, true, requests)
}

func (b *Batch) submit(ctx context.Context, write bool, requests []Request) error {
	return b.batch.Submit(ctx, write, len(requests), func(i int, into *disk.Request) { requests[i].convert(into) })
}

// Wait fills done with the completions that are ready, waiting for the first,
// and returns their number. That is zero only if no request is outstanding, done
// is empty, or ctx has ended, which ends the wait and cancels nothing.
func (b *Batch) Wait(ctx context.Context, done []Completion) (int, error) {
	return b.collect(ctx, true, done)
}

// Poll is Wait without the waiting.
func (b *Batch) Poll(done []Completion) int {
	n, _ := b.collect(context.Background(), false, done)
	return n
}

func (b *Batch) collect(ctx context.Context, wait bool, done []Completion) (int, error) {
	return b.batch.Collect(ctx, wait, len(done), func(i int, c *completion.Completion) {
		done[i] = Completion{Tag: c.Tag, Result: resultOf(&c.Tally), Err: c.Err, Latency: c.Latency}
	})
}

// Outstanding returns the number of requests whose completion has not been collected.
func (b *Batch) Outstanding() int { return b.batch.Outstanding() }

// Cancel stops the requests submitted so far. Each still completes: with
// [context.Canceled], unless the drive had already been given all of it.
func (b *Batch) Cancel() { b.batch.Cancel() }

// Close cancels, and returns once no device is at work for the batch.
// Completions can still be collected afterwards.
func (b *Batch) Close() error { return b.batch.Close() }
