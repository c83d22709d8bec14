// Package route decides which way bytes go, and says why. It is pure: callers
// find the facts, and it returns the route and the reasons. It also remembers
// the facts that are slow to find, which are the proofs and the PCIe tree.
//
// Its locks are leaves, but that [Topology] holds one while it reads the tree.
package route

import (
	"errors"

	"github.com/peerlane/peerlane/dmaplan"
)

// Policy says which routes may be taken.
type Policy struct {
	// OnlyPeer refuses what would be staged; OnlyStaged stages everything.
	OnlyPeer, OnlyStaged bool
	// AllowHost exempts host memory from OnlyPeer.
	AllowHost bool
	// PeerWrites lets writes to files go peer-to-peer where staging is allowed.
	PeerWrites bool
	// TryUnlisted admits paths that the topology rules cannot vouch for.
	TryUnlisted bool
}

// Facts are what stands in the way of peer-to-peer, in the order in which it is
// reported. Later ones cost more to find, so a caller stops at the first
// [Policy.Obstacle] and leaves the rest unset.
type Facts struct {
	HostMemory                     bool
	Memory, GPU, Storage, Topology *Reason
	FileWrite                      bool
	Proof                          *Reason
}

// Obstacle returns the first reason against peer-to-peer, or nil.
func (p Policy) Obstacle(f *Facts) *Reason {
	switch {
	case f.HostMemory:
		return hostMemory
	case f.Memory != nil:
		return f.Memory
	case p.OnlyStaged:
		return byPolicy
	case f.GPU != nil:
		return f.GPU
	case f.Storage != nil:
		return f.Storage
	case f.Topology != nil:
		return f.Topology
	case f.FileWrite && !p.OnlyPeer && !p.PeerWrites:
		return writesOff
	}
	return f.Proof
}

// Choose returns the best route, with the reason if that is [dmaplan.Staged], or
// else a [Refusal]. What cannot go [dmaplan.Direct] in place is relayed.
func (p Policy) Choose(f *Facts) (best dmaplan.Route, reason *Reason, err error) {
	if reason = p.Obstacle(f); reason == nil {
		return dmaplan.Direct, nil, nil
	}
	if best = dmaplan.Staged; f.HostMemory {
		best = dmaplan.Host
	}
	if p.OnlyPeer && !(f.HostMemory && p.AllowHost) {
		err = Refusal{reason, best}
	}
	if f.HostMemory {
		reason = nil // no step down: there is no better route
	}
	return best, reason, err
}

// ErrNoPeerToPeer matches every [Refusal].
var ErrNoPeerToPeer = errors.New("peer-to-peer is not possible")

// Refusal is policy p2p's answer to an obstacle.
type Refusal struct {
	Reason  *Reason
	Instead dmaplan.Route
}

func (r Refusal) Error() string { return ErrNoPeerToPeer.Error() + ": " + r.Reason.Text }
func (r Refusal) Unwrap() error { return ErrNoPeerToPeer }
