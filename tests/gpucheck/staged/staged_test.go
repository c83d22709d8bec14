//go:build e2e

// Package staged tests the routes that need no module, which are all that many
// machines with a real GPU can offer.
package staged

import (
	"fmt"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/modeltest"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/safetensors"
)

func TestMain(m *testing.M) { modeltest.Main(m) }

func TestPromises(t *testing.T) {
	for i, dir := range rigtest.Dirs(t) {
		for _, route := range []peerlane.Route{peerlane.Staged, peerlane.Host} {
			t.Run(fmt.Sprint(route, i), func(t *testing.T) { promises.Check(t, promises.Setting{Dir: dir, Route: route}) })
		}
	}
}

func TestModel(t *testing.T) {
	for i, dir := range rigtest.Dirs(t) {
		t.Run(fmt.Sprint(i), func(t *testing.T) { modeltest.Run(t, modeltest.Cases(dir, i, 2000, peerlane.Staged, peerlane.Host)...) })
	}
}

func TestSafetensors(t *testing.T) {
	for i, dir := range rigtest.Dirs(t) {
		t.Run(fmt.Sprint(i), func(t *testing.T) { safetensors.CheckWithoutModule(t, dir) })
	}
}
