package peerlane

import (
	"context"
	"fmt"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/disk"
)

// Hooks settle a deferred transfer's range and take its result. They run on another
// goroutine while the stream is held, so they must return soon, and call neither
// CUDA nor the manager.
type Hooks struct {
	// Begin is called when the stream gets there. The length may not exceed the
	// request's. If Begin is nil, the request's range stands.
	Begin func() (fileOffset, bufferOffset, length int64)
	// End is called before the stream goes on. If the stream fails, it is called
	// afterwards with CUDA's error, and Begin may not have been.
	End func(Result, error)

	_ struct{}
}

// DeferRead makes a read a part of [Request.Stream], as [InStream] does, with a range
// that the stream's earlier work may still decide. It needs no batch: unless it
// returns an error, End is called once. A read that meets the end of the file leaves
// the rest of its range alone.
//
// A kernel makes any copies, so GPU memory must belong to the stream's context.
// Otherwise the error matches [errors.ErrUnsupported].
func (m *Manager) DeferRead(ctx context.Context, q Request, hooks Hooks) error {
	return m.deferTransfer(ctx, false, &q, hooks)
}

// DeferWrite is DeferRead for a write.
func (m *Manager) DeferWrite(ctx context.Context, q Request, hooks Hooks) error {
	return m.deferTransfer(ctx, true, &q, hooks)
}

func (m *Manager) deferTransfer(ctx context.Context, write bool, q *Request, hooks Hooks) error {
	if hooks.End == nil {
		return fmt.Errorf("%w: a deferred transfer needs an End", ErrInvalid)
	}
	var request disk.Request
	q.convert(&request)
	inner := disk.Hooks{End: func(c *completion.Completion) { hooks.End(resultOf(&c.Tally), c.Err) }}
	if hooks.Begin != nil {
		inner.Begin = func() (r dmaplan.Range) {
			r.FileOffset, r.BufferOffset, r.Length = hooks.Begin()
			return r
		}
	}
	return m.disk.Defer(ctx, write, request, inner)
}
