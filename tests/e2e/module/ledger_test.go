//go:build e2e

package module

import (
	"os"
	"strings"
	"time"

	"github.com/peerlane/peerlane/tests/standin"
)

// A ledger counts everything that a pin takes.
type ledger struct {
	pins, providerPins, gpuReferences, descriptors int
	quotaUsed                                      uint64
	moduleUsers, driverUsers, reservations         string
}

func (d device) ledger() ledger {
	d.t.Helper()
	descriptors, err := os.ReadDir("/proc/self/fd")
	check(d.t, err)
	return ledger{
		pins: len(d.list()), quotaUsed: d.info().Used, descriptors: len(descriptors),
		providerPins: standin.Pins(d.t), gpuReferences: standin.References(d.t),
		moduleUsers: readText(d.t, "/sys/module/peerlane/refcnt"), driverUsers: readText(d.t, "/sys/module/nvidia/refcnt"),
		reservations: strings.Join(reservations(d.t), ", "),
	}
}

// awaitIdle waits until only this descriptor holds the module, which every pin and mapping does.
func (d device) awaitIdle() {
	d.t.Helper()
	eventually(d.t, "nothing else holds the module", func() bool { return readText(d.t, "/sys/module/peerlane/refcnt") == "1" })
}

// audit returns a function that checks that all taken since has come back. No pin may exist yet.
func (d device) audit() (balanced func(after string)) {
	d.t.Helper()
	d.awaitIdle()
	before := d.ledger()
	return func(after string) {
		d.t.Helper()
		for deadline := time.Now().Add(patience); ; time.Sleep(20 * time.Millisecond) {
			if now := d.ledger(); now == before {
				return
			} else if time.Now().After(deadline) {
				d.t.Fatalf("after %s:\n%+v\nbefore:\n%+v", after, now, before)
			}
		}
	}
}
