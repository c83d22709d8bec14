package model

import (
	"fmt"
	"strings"

	"github.com/peerlane/peerlane"
)

// span is the bytes from from up to to.
type span struct{ from, to int64 }

func (s span) length() int64 { return max(s.to-s.from, 0) }

func (s span) within(other span) span { return span{max(s.from, other.from), min(s.to, other.to)} }

func (s span) meets(other span) bool { return s.within(other).length() > 0 }

func down(n, unit int64) int64 { return n / unit * unit }
func up(n, unit int64) int64   { return down(n+unit-1, unit) }

// transfer is one request.
type transfer struct {
	span     // in the file
	write    bool
	buffer   int
	bufferAt int64
	// data is what it should deliver, which at the end of the file is less than it asks for.
	data []byte
	done peerlane.Completion
}

func (t *transfer) String() string {
	format := "read of %d bytes at %d into buffer %d at %d"
	if t.write {
		format = "write of %d bytes at %d from buffer %d at %d"
	}
	return fmt.Sprintf(format, t.length(), t.from, t.buffer, t.bufferAt)
}

// batchKind is the options of a batch.
type batchKind struct {
	depth           int
	noMerge, notify bool
}

// stop is a way to cancel.
type stop string

const (
	// byCount ends the context when it is asked for the Nth time, and so reaches every stage of a transfer.
	byCount  stop = "its context's count"
	byTimer  stop = "its context's timer"
	byCancel stop = "Batch.Cancel"
	byClose  stop = "Batch.Close"
)

// step is calls that are under way together. Their ranges overlap in neither
// file nor buffer, but for a rival's.
type step struct {
	// Each call has one direction. Without a batch it has one transfer, and a goroutine of its own.
	calls [][]*transfer
	batch *batchKind
	// rival is the last call, if that is a write over part of the first.
	rival *transfer
	// end is where the writes end.
	end int64

	stop stop
	// after counts what comes before the stop: questions, microseconds or completions.
	after int
	// collect is the most completions taken at a time, and poll says to look before waiting.
	collect int
	poll    bool

	// fill goes into the buffers beforehand, at fillAt.
	fill   []byte
	fillAt int64
	job    *job
	// unseen leaves a write unread until later, since a direct read would flush the page cache.
	unseen bool
}

func (s *step) transfers(yield func(*transfer) bool) {
	for _, call := range s.calls {
		for _, t := range call {
			if !yield(t) {
				return
			}
		}
	}
}

// ordered reports whether the file must grow from the front through all of the
// step's writes, and not only through each.
func (s *step) ordered() bool {
	return len(s.calls) == 1 && (len(s.calls[0]) == 1 || !s.batch.noMerge)
}

func (s *step) String() string {
	var out strings.Builder
	count := 0
	for range s.transfers {
		count++
	}
	if fmt.Fprint(&out, s.calls[0][0]); count > 1 {
		fmt.Fprintf(&out, " and %d more", count-1)
	}
	if len(s.calls) > 1 {
		fmt.Fprintf(&out, ", in %d calls", len(s.calls))
	}
	if s.batch != nil {
		fmt.Fprintf(&out, ", in a batch %+v", *s.batch)
	}
	if s.rival != nil {
		fmt.Fprint(&out, ", against a ", s.rival)
	}
	if s.stop != "" {
		fmt.Fprintf(&out, ", stopped by %s after %d", s.stop, s.after)
	}
	if s.job != nil {
		fmt.Fprint(&out, ", beside the neighbour")
	}
	return out.String()
}
