// Package nic moves bytes between buffers and RDMA NICs.
package nic

import (
	"errors"
	"sync"

	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/lifetime"
	"github.com/peerlane/peerlane/internal/memory"
	"github.com/peerlane/peerlane/internal/route"
)

// Config is what an engine shares with the rest of its manager.
type Config struct {
	Scope    *lifetime.Scope
	Policy   route.Policy
	Memory   *memory.Manager
	Topology *route.Topology
	Proofs   *route.Proofs
	Ledger   *completion.Ledger
	// TrafficClass is for connections that choose none.
	TrafficClass int
}

// Engine makes connections, regions and rings.
type Engine struct {
	Config
	conns   lifetime.Set[*Conn]
	rings   lifetime.Set[*RingEnd]
	regions lifetime.Set[*Region] // in callers' own domains

	// kernels has each *RingEnd that serves one, for StopKernels to reach without a lock.
	kernels     sync.Map
	stopKernels sync.Once
}

// NewEngine returns an engine with nothing open.
func NewEngine(c Config) *Engine {
	return &Engine{Config: c, conns: lifetime.NewSet[*Conn](c.Scope), rings: lifetime.NewSet[*RingEnd](c.Scope), regions: lifetime.NewSet[*Region](c.Scope)}
}

// StopKernels comes before any lock, whose holder may be in a CUDA call that waits for one of them.
func (r *Engine) StopKernels() {
	r.stopKernels.Do(func() {
		for e := range r.kernels.Range {
			e.(*RingEnd).role.stop()
		}
	})
}

// Stop ends all transfers. The scope must be shut.
func (r *Engine) Stop() {
	for _, e := range r.rings.Members(nil) {
		e.end(errRingClosed)
	}
	for _, c := range r.conns.Members(nil) {
		_ = c.end(errConnClosed)
	}
}

// Close releases everything, once no call is left.
func (r *Engine) Close() error {
	return errors.Join(r.rings.Close(), r.conns.Close(), r.regions.Close())
}
