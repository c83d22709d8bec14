package doctor

import (
	"runtime"
	"testing"
	"time"

	"github.com/peerlane/peerlane/p2p"
)

// Keeping these 62,500 pairs would take twice the room allowed.
func TestNoPairIsKept(t *testing.T) {
	const each = 250
	var devices []p2p.Device
	for i := range uint32(each) {
		devices = append(devices, p2p.Device{Address: p2p.Address{Domain: i, Bus: 1}, Kind: p2p.GPU}, p2p.Device{Address: p2p.Address{Domain: i, Bus: 2}, Kind: p2p.NVMe})
	}
	m := p2p.NewMachine(p2p.Host{}, devices)
	heap := func() uint64 {
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return stats.HeapAlloc
	}
	runtime.GC()
	before, most, done := heap(), uint64(0), make(chan *Report)
	go func() { done <- Saved(m) }()
	for {
		select {
		case r := <-done:
			if r.Verdicts[p2p.Unknown] != each*each || most > 2*before+24<<20 {
				t.Errorf("the heap went from %d to %d bytes for %v", before, most, r.Verdicts)
			}
			return
		case <-time.After(10 * time.Millisecond):
			most = max(most, heap())
		}
	}
}
