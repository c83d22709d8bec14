package rigtest

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/peerlane/peerlane/tests/rig/wire"
)

// The network of the machines roce and pair.
const (
	// Address is the IPv4 address of the guest that runs the tests.
	Address = wire.FirstAddress
	// OtherAddress is that of a pair's second guest.
	OtherAddress = wire.SecondAddress
	// Link is the name of each guest's interface.
	Link = wire.Link
	// RDMADevice is the name of the Soft-RoCE device on it.
	RDMADevice = wire.RDMADevice
)

// LinkDown pulls this guest's cable, until restore is called or the test ends. Its port
// goes down; the other guest's stays up and hears nothing. Commands on the other guest still work.
// Soft-RoCE's management queue pair does not recover, so rdma_cm then needs a new device.
//
// `ip link set down` would not do: virtio-net then keeps the packets that it was
// sending, and Soft-RoCE cannot destroy their queue pair.
func LinkDown(t testing.TB) (restore func()) {
	t.Helper()
	Need(t, "pair")
	change := func(op wire.Op, state string) {
		ask(t, wire.Request{Op: op})
		await(t, "the port to be "+state, func() bool {
			now, _ := os.ReadFile("/sys/class/infiniband/" + RDMADevice + "/ports/1/state")
			return strings.Contains(string(now), state)
		})
	}
	change(wire.PullCable, "DOWN")
	restore = func() { change(wire.PlugCable, "ACTIVE") }
	t.Cleanup(restore)
	return restore
}

// LosePackets drops that percentage of the packets in each direction of a pair's link, until the
// test ends; 100 cuts the link while both ports stay up. It returns a function that counts the
// packets dropped so far.
// No RDMA may be under way: the link refuses packets for a moment, and Soft-RoCE then fails the queue pair.
func LosePackets(t testing.TB, percent float64) (dropped func() int) {
	t.Helper()
	Need(t, "pair")
	onBoth := func(args ...string) []string {
		other := StartOther(t, "tc", args...)
		return []string{Run(t, "tc", args...), other.Output()}
	}
	// netem's own queue, of 1000 packets, would drop more than was asked for.
	onBoth("qdisc", "add", "dev", Link, "root", "netem", "limit", "100000", "loss", fmt.Sprint(percent, "%"))
	t.Cleanup(func() { onBoth("qdisc", "del", "dev", Link, "root") })
	return func() (total int) {
		for _, report := range onBoth("-statistics", "qdisc", "show", "dev", Link) {
			total += drops(t, report)
		}
		return total
	}
}

// DropRoCE drops, as they arrive at the first guest of a pair, the RoCE packets over IPv4 whose
// sequence number ends in one of the given bytes, until the test ends. It returns a function that
// counts the packets dropped so far.
func DropRoCE(t testing.TB, lowBytes ...uint8) (dropped func() int) {
	t.Helper()
	Need(t, "pair")
	script := "qdisc add dev " + Link + " ingress\n"
	for _, low := range lowBytes {
		// The number ends after 20 bytes of IP, 8 of UDP and 12 of the transport header.
		script += fmt.Sprintf("filter add dev %s parent ffff: protocol ip prio 1 u32 "+
			"match ip protocol 17 0xff match ip dport 4791 0xffff match u8 %d 0xff at 39 action drop\n", Link, low)
	}
	Run(t, "sh", "-c", `printf %s "$0" | tc -batch -`, script)
	t.Cleanup(func() { Run(t, "tc", "qdisc", "del", "dev", Link, "ingress") })
	return func() int { return drops(t, Run(t, "tc", "-statistics", "qdisc", "show", "dev", Link, "ingress")) }
}

func drops(t testing.TB, report string) (n int) {
	_, count, _ := strings.Cut(report, "(dropped ")
	if _, err := fmt.Sscanf(count, "%d", &n); err != nil {
		t.Fatalf("tc reports no drops: %s", report)
	}
	return n
}

// patience bounds every wait, so that a hang fails one test and not the whole boot.
const patience = 2 * time.Minute

func await(t testing.TB, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatalf("waited %v for %s", patience, what)
		}
	}
}
