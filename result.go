package peerlane

import (
	"errors"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/route"
)

// Route is the way that bytes travel.
type Route string

const (
	// Direct is DMA between the drive and the buffer itself.
	Direct Route = "direct"
	// Relay is DMA between the drive and a small GPU pool, plus a copy inside the GPU.
	Relay Route = "relay"
	// Staged passes through pinned host memory.
	Staged Route = "staged"
	// Host serves a buffer that is host memory.
	Host Route = "host"
)

// Routes counts bytes by the route that they took. Its JSON leaves out unused routes.
type Routes struct {
	Direct int64 `json:"direct,omitempty"`
	Relay  int64 `json:"relay,omitempty"`
	Staged int64 `json:"staged,omitempty"`
	Host   int64 `json:"host,omitempty"`

	_ struct{}
}

func routesOf(bytes *[dmaplan.Host + 1]int64) Routes {
	return Routes{Direct: bytes[dmaplan.Direct], Relay: bytes[dmaplan.Relay], Staged: bytes[dmaplan.Staged], Host: bytes[dmaplan.Host]}
}

// Total returns the bytes of all routes.
func (r Routes) Total() int64 { return r.Direct + r.Relay + r.Staged + r.Host }

// Add adds other's counts to r's.
func (r *Routes) Add(other Routes) {
	r.Direct += other.Direct
	r.Relay += other.Relay
	r.Staged += other.Staged
	r.Host += other.Host
}

// All yields the routes that were used, best first, with their bytes.
func (r Routes) All(yield func(Route, int64) bool) {
	for i, bytes := range [...]int64{r.Direct, r.Relay, r.Staged, r.Host} {
		if bytes != 0 && !yield([...]Route{Direct, Relay, Staged, Host}[i], bytes) {
			return
		}
	}
}

// Reason explains a step down from the direct route.
type Reason struct {
	// Code is the kind of cause, for programs; docs/routes.md lists them.
	Code string `json:"code"`
	// Text is one line for people. Its wording may change.
	Text string `json:"text"`
	// Route is the one taken instead, by Bytes bytes. A reason with no bytes is
	// a remark on that route.
	Route Route `json:"route"`
	Bytes int64 `json:"bytes"`
	// ProofFailed is set, with the code "unproven", if the proof ran and the path
	// did not pass it. Otherwise the proof could not be run, and may pass later.
	ProofFailed bool `json:"-"`

	_ struct{}
}

func reasonOf(r *route.Reason, taken dmaplan.Route, bytes int64) Reason {
	return Reason{Code: r.Code.String(), Text: r.Text, Route: Route(taken.String()), Bytes: bytes, ProofFailed: r.ProofFailed}
}

// Obstacle returns the reason behind an error that matches [ErrNoPeerToPeer].
// Its Route is the one that [PolicyAuto] would have taken.
func Obstacle(err error) (reason Reason, ok bool) {
	refusal, ok := errors.AsType[route.Refusal](err)
	if !ok {
		return Reason{}, false
	}
	return reasonOf(refusal.Reason, refusal.Instead, 0), true
}

// Result says what a transfer moved, and which way.
type Result struct {
	// Bytes counts what arrived, even if the transfer failed. For a file, they
	// are then the first of the range, and later ones may have changed too.
	Bytes  int64
	Routes Routes
	// Cached counts those of the [Staged] and [Host] bytes that a read took from the page cache.
	Cached int64

	tally route.Tally
}

func resultOf(t *route.Tally) Result {
	routes := routesOf(&t.Bytes)
	return Result{Bytes: routes.Total(), Routes: routes, Cached: t.Cached, tally: *t}
}

// Reasons accounts for every byte that was relayed or staged.
func (r Result) Reasons() (reasons []Reason) {
	r.tally.Reasons(func(reason *route.Reason, taken dmaplan.Route, bytes int64) {
		reasons = append(reasons, reasonOf(reason, taken, bytes))
	})
	return reasons
}

// Summary adds up results. The zero value is empty.
type Summary struct {
	Bytes  int64
	Routes Routes
	Cached int64
	// Reasons holds each distinct reason once, with the sum of its bytes.
	Reasons []Reason

	_ struct{}
}

// Add counts one more result. It allocates only for a reason not seen before.
func (s *Summary) Add(r Result) {
	s.Bytes, s.Cached = s.Bytes+r.Bytes, s.Cached+r.Cached
	s.Routes.Add(r.Routes)
	r.tally.Reasons(func(reason *route.Reason, taken dmaplan.Route, bytes int64) {
		// The newest reason is the likeliest to recur.
		for i := len(s.Reasons) - 1; i >= 0; i-- {
			if known := &s.Reasons[i]; known.Text == reason.Text && string(known.Route) == taken.String() {
				known.Bytes += bytes
				return
			}
		}
		s.Reasons = append(s.Reasons, reasonOf(reason, taken, bytes))
	})
}
