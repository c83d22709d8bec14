//go:build e2e

package ring

import (
	"net/netip"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/rigtest"
)

// Linux waits a second for a peer's Ethernet address, and asks only once in that time.
func TestPairConnectOutlastsALostARP(t *testing.T) {
	m := manager(t, "pair")
	// The first request then goes to a daemon that is not there, and the second leaves after that second.
	for name, value := range map[string]string{"app_solicit": "1", "retrans_time_ms": "1300"} {
		path := "/proc/sys/net/ipv4/neigh/" + rigtest.Link + "/" + name
		old := must(os.ReadFile(path))
		check(t, os.WriteFile(path, []byte(value), 0))
		t.Cleanup(func() { check(t, os.WriteFile(path, old, 0)) })
	}
	connect := func(address string) error {
		peer, options := netip.MustParseAddr(address), peerlane.RingOptions{Slots: 4, SlotSize: 64}
		ring := must(m.NewRing(t.Context(), must(m.AllocHost(4096)), peer, options))
		defer ring.Close()
		rigtest.Run(t, "ip", "neighbour", "flush", "dev", rigtest.Link)
		return ring.Connect(peerlane.RingEndpoint{GID: peer, QueuePair: 17})
	}
	check(t, connect(rigtest.OtherAddress))
	if known := rigtest.Run(t, "ip", "neighbour", "show", rigtest.OtherAddress); !strings.Contains(known, "lladdr") {
		t.Errorf("the peer's address is not known: %q", known)
	}
	// The pair's link has nobody else on it.
	expectError(t, connect("192.0.2.3"), unix.ETIMEDOUT, "192.0.2.3")
}
