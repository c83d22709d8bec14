package rigtest

import (
	"testing"

	"github.com/peerlane/peerlane/tests/rig/wire"
)

// CaptureLink calls f and returns a pcap file of what crossed a pair's link meanwhile, after any loss.
// It also returns the fields that tshark, on the host, reads in that file, for package tshark to compare.
func CaptureLink(t testing.TB, f func()) (pcap, fields []byte) {
	t.Helper()
	Need(t, "pair")
	ask(t, wire.Request{Op: wire.StartCapture})
	defer func() {
		reply := ask(t, wire.Request{Op: wire.StopCapture})
		pcap, fields = reply.Data, reply.Fields
	}()
	f()
	return
}
