package bench

import (
	"encoding/xml"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
)

func TestSweepTakesWhatTheEnvironmentAllows(t *testing.T) {
	path := filepath.Join(t.TempDir(), "data")
	if err := os.WriteFile(path, make([]byte, 4<<20), 0o600); err != nil {
		t.Fatal(err)
	}
	for policy, want := range map[string]string{"": "[direct relay staged host]", "p2p": "[direct relay]", "staged": "[staged]"} {
		t.Setenv("PEERLANE_ROUTE", policy)
		points, err := Sweep(t.Context(), Options{Paths: []string{path}, GPUs: []int{99}, Depth: 1, Duration: time.Millisecond}, nil, nil)
		var routes []peerlane.Route
		for _, p := range points {
			routes = append(routes, p.Route)
		}
		if routes = slices.Compact(routes); err != nil || fmt.Sprint(routes) != want || len(points) != 6*len(routes) {
			t.Errorf("policy %q: %d points on %v, %v", policy, len(points), routes, err)
		}
	}
}

func TestPlotRunsLeftToRightInAnyOrder(t *testing.T) {
	var points []Point
	for _, block := range []int64{1 << 20, 4 << 10, 64 << 10} {
		points = append(points, Point{Route: peerlane.Host, Block: block, Result: &Result{BytesPerSecond: 1e9}})
	}
	var picture struct {
		Line struct {
			Points string `xml:"points,attr"`
		} `xml:"polyline"`
	}
	if err := xml.Unmarshal(Plot(Options{}, points), &picture); err != nil {
		t.Fatal(err)
	}
	var xs [3]float64
	for i, point := range strings.Fields(picture.Line.Points) {
		fmt.Sscanf(point, "%f,", &xs[i])
	}
	if !(0 < xs[0] && xs[0] < xs[1] && xs[1] < xs[2]) {
		t.Errorf("the line is %s", picture.Line.Points)
	}
}
