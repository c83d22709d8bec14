// Package route decides which way a transfer's bytes go, proves peer-to-peer
// paths before their first use, and runs the pipelines that move the bytes.
//
// A [Batch] sorts requests into groups that share a file and a buffer, and
// gives each group to the lane of its volume and GPU. A lane cuts its requests
// into flights, each one read or write, and sees them through the drive's
// queue and, where they bounce, through a pool and the GPU's copy engine.
package route

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/p2p"
	"github.com/peerlane/peerlane/p2p/report"
)

// Config is the policy of a router.
type Config struct {
	// OnlyPeer refuses what would be staged; OnlyStaged stages everything.
	OnlyPeer, OnlyStaged bool
	PeerWrites           bool
	TryUnlisted          bool
	// TrafficClass is for connections that choose none.
	TrafficClass int
}

// Router owns the pools, the proofs and everything made through it.
type Router struct {
	config  Config
	host    *site
	machine func() (*p2p.Machine, error)
	serial  atomic.Uint64
	// calls counts the operations, other than transfers, that use sites.
	calls sync.WaitGroup
	// closing ends when Close begins, for calls that wait on a peer.
	closing      context.Context
	beginClosing func()

	opening sync.Mutex // held while a GPU is opened, which is slow
	sites   sync.Map   // ordinal → *site

	mutex   sync.Mutex
	closed  bool
	batches map[*Batch]bool
	buffers map[*Buffer]bool
	files   map[*File]bool
	conns   map[*Conn]bool
	rings   map[*RingEnd]bool
	regions map[*Region]bool // in callers' own domains
	shelves map[uint64]*shelf
	retired Totals // of closed batches, connections and rings

	// kernels has each *RingEnd that serves one, for Close to reach without a lock.
	kernels     sync.Map
	stopKernels sync.Once
}

// New returns a router. It touches no GPU until memory on one is used.
func New(config Config) *Router {
	closing, beginClosing := context.WithCancel(context.Background())
	return &Router{
		closing: closing, beginClosing: beginClosing, conns: map[*Conn]bool{}, regions: map[*Region]bool{}, rings: map[*RingEnd]bool{},
		config: config, host: newHostSite(), machine: sync.OnceValues(liveMachine),
		batches: map[*Batch]bool{}, buffers: map[*Buffer]bool{}, files: map[*File]bool{}, shelves: map[uint64]*shelf{},
	}
}

// Machine returns the PCIe tree that routes are decided on.
func (r *Router) Machine() (*p2p.Machine, error) { return r.machine() }

func liveMachine() (*p2p.Machine, error) {
	var options report.Options
	if module, err := gpu.OpenModule(); err == nil {
		defer module.Close()
		options.ACS = module.ACS
	}
	count, _ := gpu.Count()
	for ordinal := range count {
		if properties, err := gpu.Describe(ordinal); err == nil {
			options.GPUs = append(options.GPUs, properties.Address)
		}
	}
	return report.Live(options)
}

// enter keeps Close waiting until calls.Done.
func (r *Router) enter() error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.closed {
		return fs.ErrClosed
	}
	r.calls.Add(1)
	return nil
}

// track adds an object to one of the sets that Close empties.
func track[T comparable](r *Router, set map[T]bool, object T) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.closed {
		return fs.ErrClosed
	}
	set[object] = true
	return nil
}

// untrack reports whether the object was still open.
func untrack[T comparable](r *Router, set map[T]bool, object T) bool {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	open := set[object]
	delete(set, object)
	return open
}

func tracked[T comparable](r *Router, set map[T]bool) []T {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return slices.Collect(maps.Keys(set))
}

func (r *Router) site(ordinal int) (*site, error) {
	if s, ok := r.sites.Load(ordinal); ok {
		return s.(*site), nil
	}
	r.opening.Lock()
	defer r.opening.Unlock()
	if s, ok := r.sites.Load(ordinal); ok {
		return s.(*site), nil
	}
	device, err := gpu.Open(ordinal)
	if err != nil {
		return nil, err
	}
	s := newGPUSite(device)
	r.sites.Store(ordinal, s)
	return s, nil
}

// Totals sums the counters of every batch, connection and ring that there has been.
func (r *Router) Totals() Totals {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	totals := r.retired
	for b := range r.batches {
		b.mutex.Lock()
		totals.add(&b.totals)
		b.mutex.Unlock()
	}
	for c := range r.conns {
		c.mutex.Lock()
		totals.add(&c.totals)
		c.mutex.Unlock()
	}
	for e := range r.rings {
		e.addTo(&totals)
	}
	return totals
}

// Close cancels all transfers, waits until no device is at work, and releases
// everything.
func (r *Router) Close() error {
	// Before any lock, whose holder may be in a CUDA call that waits for one of them.
	r.stopKernels.Do(func() {
		for e := range r.kernels.Range {
			e.(*RingEnd).role.stop()
		}
	})
	r.mutex.Lock()
	closed := r.closed
	r.closed = true
	r.mutex.Unlock()
	if closed {
		return fs.ErrClosed
	}

	r.beginClosing()
	rings := tracked(r, r.rings)
	for _, e := range rings {
		e.end(errRingClosed)
	}
	// Next, since their waiting receives may hold slabs that others wait for.
	conns := tracked(r, r.conns)
	for _, c := range conns {
		_ = c.end(errConnClosed)
	}
	batches := tracked(r, r.batches)
	for _, b := range batches {
		b.Cancel()
	}
	for _, b := range batches {
		_ = b.Close()
	}
	r.calls.Wait()
	var errs []error
	keep := func(err error) {
		if !errors.Is(err, fs.ErrClosed) {
			errs = append(errs, err)
		}
	}
	for _, e := range rings {
		keep(e.Close())
	}
	for _, c := range conns {
		keep(c.Close())
	}
	for _, g := range tracked(r, r.regions) {
		keep(g.Close())
	}
	for _, b := range tracked(r, r.buffers) {
		keep(b.Close())
	}
	for _, f := range tracked(r, r.files) {
		keep(f.Close())
	}
	keep(r.host.close())
	pinned := false
	for _, s := range r.sites.Range {
		pinned = pinned || s.(*site).relay != nil
		keep(s.(*site).close())
	}
	if pinned {
		gpu.AwaitDrain(context.Background())
	}
	return errors.Join(errs...)
}

// refs counts the users of something that the last of them releases.
type refs struct{ count atomic.Int64 }

// take fails once the count has reached zero.
func (r *refs) take() bool {
	for {
		n := r.count.Load()
		if n == 0 || r.count.CompareAndSwap(n, n+1) {
			return n > 0
		}
	}
}

func (r *refs) drop() (last bool) { return r.count.Add(-1) == 0 }
