package peerlane

import (
	"time"

	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/route"
)

// Counters are a manager's totals since it was made. They never fall.
type Counters struct {
	// Read counts what came into buffers, from files or from NICs, and Write what left them.
	Read, Write TransferCounters

	_ struct{}
}

// TransferCounters count the completed requests of one direction.
type TransferCounters struct {
	// Requests includes the Errors and the Cancelled. Reaching the end of a file is neither.
	Requests, Errors, Cancelled int64
	Routes                      Routes
	// Cached counts the bytes that came from the page cache.
	Cached int64
	// StepDowns counts requests by [Reason.Code].
	StepDowns map[string]int64
	// Latency is a cumulative histogram. What is slower than its last limit
	// shows only in Requests.
	Latency    []LatencyBucket
	LatencySum time.Duration

	_ struct{}
}

// LatencyBucket counts the requests that took less than a limit.
type LatencyBucket struct {
	Limit time.Duration
	Count int64

	_ struct{}
}

// Counters returns the totals so far.
func (m *Manager) Counters() Counters {
	totals := m.ledger.Sum()
	return Counters{Read: countersOf(&totals.Read), Write: countersOf(&totals.Write)}
}

func countersOf(c *completion.Counters) TransferCounters {
	out := TransferCounters{
		Requests: c.Requests, Errors: c.Errors, Cancelled: c.Cancelled,
		Routes: routesOf(&c.Bytes), Cached: c.Cached, StepDowns: map[string]int64{}, LatencySum: c.LatencySum,
	}
	for code, count := range c.StepDowns {
		if count > 0 {
			out.StepDowns[route.Code(code).String()] = count
		}
	}
	var below int64
	for i, count := range c.Latency[:completion.LatencyBuckets-1] {
		below += count
		out.Latency = append(out.Latency, LatencyBucket{Limit: time.Microsecond << i, Count: below})
	}
	return out
}
