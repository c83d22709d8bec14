package bulk

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/peerlane/peerlane"
)

// progressStep is how much of a file one request, and so one report of progress, covers.
const progressStep = 64 << 20

// Load reads the ranges in one batch, and stops at the first failure. A file that
// ends before its range does gives an error that matches [io.ErrUnexpectedEOF].
//
// The report's time includes any proof that has yet to run. [peerlane.Manager.Plan]
// runs those beforehand.
func Load(ctx context.Context, m *peerlane.Manager, ranges []peerlane.Request, progress Progress) (Report, error) {
	return transfer(ctx, m, (*peerlane.Batch).Read, ranges, progress.Begin("load", total(ranges)))
}

// Save writes the buffers' side of the ranges in a row to out, which comes from
// [peerlane.Manager.Create], and publishes it.
func Save(ctx context.Context, m *peerlane.Manager, ranges []peerlane.Request, out *peerlane.File, progress Progress) (*FileReport, error) {
	writes := slices.Clone(ranges)
	var end int64
	for i := range writes {
		writes[i].File, writes[i].FileOffset = out, end
		end += writes[i].Length
	}
	report, err := transfer(ctx, m, (*peerlane.Batch).Write, writes, progress.Begin("save", end))
	if err != nil {
		return nil, err
	}
	if err := out.Publish(); err != nil {
		return nil, err
	}
	return &FileReport{Path: out.Name(), Report: report}, nil
}

func total(ranges []peerlane.Request) (bytes int64) {
	for _, q := range ranges {
		bytes += q.Length
	}
	return bytes
}

// check refuses a range that is not within a buffer.
func check(ranges []peerlane.Request) error {
	for i, q := range ranges {
		if len(q.Extents) > 0 {
			return fmt.Errorf("%w: range %d has extents; give each as a range", peerlane.ErrInvalid, i)
		}
		if q.Buffer == nil || q.BufferOffset < 0 || q.Length < 0 || q.Length > q.Buffer.Size()-q.BufferOffset {
			return fmt.Errorf("%w: range %d, of %d bytes at offset %d, is not within a buffer", peerlane.ErrInvalid, i, q.Length, q.BufferOffset)
		}
	}
	return nil
}

// split cuts ranges at each multiple of progressStep in their files, and tags the
// pieces with their range's index.
func split(ranges []peerlane.Request) (pieces []peerlane.Request) {
	for i, q := range ranges {
		for q.Length > 0 {
			piece := q
			piece.Length, piece.Tag = min(q.Length, progressStep-q.FileOffset%progressStep), uint64(i)
			pieces = append(pieces, piece)
			q.FileOffset, q.BufferOffset, q.Length = q.FileOffset+piece.Length, q.BufferOffset+piece.Length, q.Length-piece.Length
		}
	}
	return pieces
}

type submitFunc func(*peerlane.Batch, context.Context, []peerlane.Request) error

// transfer submits all in one call, which is what lets the batch merge neighbours.
func transfer(ctx context.Context, m *peerlane.Manager, submit submitFunc, ranges []peerlane.Request, advance func(int64)) (Report, error) {
	if err := check(ranges); err != nil {
		return Report{}, err
	}
	batch, err := m.NewBatch(nil)
	if err != nil {
		return Report{}, err
	}
	defer batch.Close()

	start := time.Now()
	if err := submit(batch, ctx, split(ranges)); err != nil {
		return Report{}, err
	}
	var summary peerlane.Summary
	done := make([]peerlane.Completion, 64)
	for batch.Outstanding() > 0 {
		n, err := batch.Wait(ctx, done)
		if err != nil {
			return Report{}, err
		}
		for _, completion := range done[:n] {
			if completion.Err == io.EOF {
				return Report{}, fmt.Errorf("%s shrank while it was read: %w", ranges[completion.Tag].File.Name(), io.ErrUnexpectedEOF)
			} else if completion.Err != nil {
				return Report{}, completion.Err
			}
			summary.Add(completion.Result)
			advance(completion.Bytes)
		}
	}
	return NewReport(summary, time.Since(start)), nil
}
