//go:build e2e

package nic

import (
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/promises"
)

func TestRoceARegionKeepsASmallBuffersPlaceAndReachesNoNeighbour(t *testing.T) {
	const size = 4096
	m, data := manager(t, peerlane.PolicyP2P), promises.Random(1, size)
	for _, shift := range []int64{-1, 1} {
		a, b := connect(t, m, m, &peerlane.ConnOptions{QueuePairs: 1})
		before, target, after := filled(t, m, data), filled(t, m, data), filled(t, m, data)
		remote := promises.Must(register(t, b, target, both, peerlane.MeansWindow).Remote())
		target.Close()
		next := filled(t, m, data)
		write := peerlane.Message{Op: peerlane.OpWrite, Region: register(t, a, filled(t, m, make([]byte, size)), 0, peerlane.MeansWindow), Length: size, Remote: remote}
		succeed(t, a, write)
		write.Remote.Address += uint64(shift)
		expectError(t, outcome(t, a, write).Err, peerlane.ErrDisconnected, "does not allow that access")
		for _, neighbour := range []*peerlane.Buffer{before, after, next} {
			expectContents(t, neighbour, data)
		}
	}
}
