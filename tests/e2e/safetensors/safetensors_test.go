//go:build e2e

package safetensors_test

import (
	"fmt"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/safetensors"
)

func TestLoadsPeerToPeer(t *testing.T) {
	models := safetensors.Models(t)
	for i, dir := range rigtest.Dirs(t) {
		for _, m := range models {
			if i > 0 && m.Name != "odd" {
				continue // to keep the rig's run short
			}
			for _, layout := range safetensors.Layouts {
				t.Run(fmt.Sprint(i, ",", m.Name, ",", layout), func(t *testing.T) {
					var routes peerlane.Routes
					load := func() { routes = m.Load(t, dir, peerlane.PolicyP2P, false, layout) }
					if !rigtest.InRig() {
						load()
					} else if dma := rigtest.TraceDMA(t, load); dma.ToGPU < m.Bytes {
						t.Errorf("the drives wrote %d bytes to the GPU, and the tensors have %d", dma.ToGPU, m.Bytes)
					}
					t.Logf("%+v", routes)
					if routes.Direct+routes.Relay != m.Bytes {
						t.Errorf("%d bytes went %+v", m.Bytes, routes)
					}
					// Elsewhere, the ends of a buffer may have no window.
					if rigtest.InRig() && layout == safetensors.InStep && routes.Direct < m.Bytes/2 {
						t.Errorf("of %d bytes, only %d went direct", m.Bytes, routes.Direct)
					}
				})
			}
		}
	}
}
