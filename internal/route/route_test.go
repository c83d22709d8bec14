package route

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/p2p"
)

func TestChoose(t *testing.T) {
	module, far := Reasonf(CodeModule, "missing"), Reasonf(CodeTopology, "too far")
	peer, staged := Policy{OnlyPeer: true}, Policy{OnlyStaged: true}
	for name, c := range map[string]struct {
		policy  Policy
		facts   Facts
		best    dmaplan.Route
		reason  *Reason
		refused bool
	}{
		"nothing in the way":       {Policy{}, Facts{}, dmaplan.Direct, nil, false},
		"the first obstacle":       {Policy{}, Facts{GPU: module, Topology: far}, dmaplan.Staged, module, false},
		"an obstacle under p2p":    {peer, Facts{Topology: far}, dmaplan.Staged, far, true},
		"the policy":               {staged, Facts{GPU: module}, dmaplan.Staged, byPolicy, false},
		"host memory":              {staged, Facts{HostMemory: true}, dmaplan.Host, nil, false},
		"host memory under p2p":    {peer, Facts{HostMemory: true}, dmaplan.Host, nil, true},
		"a write":                  {Policy{}, Facts{FileWrite: true}, dmaplan.Staged, writesOff, false},
		"a write that is allowed":  {Policy{PeerWrites: true}, Facts{FileWrite: true}, dmaplan.Direct, nil, false},
		"a write under p2p":        {peer, Facts{FileWrite: true}, dmaplan.Direct, nil, false},
		"a write with an obstacle": {Policy{}, Facts{FileWrite: true, Topology: far}, dmaplan.Staged, far, false},
	} {
		if best, reason, err := c.policy.Choose(&c.facts); best != c.best || reason != c.reason || errors.Is(err, ErrNoPeerToPeer) != c.refused {
			t.Errorf("%s: %v, %v, %v", name, best, reason, err)
		}
	}
}

func TestAFailedProofStands(t *testing.T) {
	var proofs Proofs
	p := proofs.Of(0, "nic")
	p.Pass(ToGPU)
	if _, owed := p.Standing(FromGPU); !owed {
		t.Error("one direction has proven the other")
	}
	p.Fail(ToGPU, "wrong")
	p.Pass(ToGPU)
	p.Pass(FromGPU)
	for _, d := range []Direction{ToGPU, FromGPU} {
		if failure, owed := proofs.Of(0, "nic").Standing(d); failure == nil || !failure.ProofFailed || owed {
			t.Errorf("direction %d: %v, %v", d, failure, owed)
		}
	}
	if failure, owed := proofs.Of(1, "nic").Standing(ToGPU); failure != nil || !owed {
		t.Error("another GPU shares the proof")
	}
}

func TestTheTreeIsReadAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reads, problem := 0, errors.New("too many open files")
		topology := Topology{Read: func() (*p2p.Machine, error) { reads++; return &p2p.Machine{}, problem }}
		want := func(when string, count int, wanted ...p2p.Address) {
			t.Helper()
			if _, err := topology.Machine(wanted...); reads != count || err != problem {
				t.Fatalf("%s: read %d times, want %d: %v", when, reads, count, err)
			}
		}
		want("at first", 1)
		want("just after an error", 1)
		time.Sleep(errorLifetime)
		problem = nil
		want("later", 2)
		want("at once", 2)
		want("for a device that it lacks", 3, p2p.Address{Bus: 1})
		want("for the same device", 3, p2p.Address{Bus: 1})
		time.Sleep(treeLifetime)
		want("once it is old", 4)
	})
}
