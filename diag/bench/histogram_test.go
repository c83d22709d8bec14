package bench

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func TestQuantilesAreWithinOnePercent(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		var halves [2]histogram
		all := make([]time.Duration, 1+random.IntN(500))
		for i := range all {
			all[i] = time.Duration(random.Int64() >> random.IntN(64))
			halves[i%2].add(all[i])
		}
		h := &halves[0]
		h.merge(&halves[1])
		slices.Sort(all)
		left := all
		for _, bin := range h.bins() {
			if least, most := float64(left[0])/1e9, float64(left[bin.Count-1])/1e9; least < bin.Least || most >= bin.Below {
				t.Fatalf("%+v holds %v", bin, left[:bin.Count])
			}
			left = left[bin.Count:]
		}
		if len(left) > 0 {
			t.Fatalf("%v are in no bin", left)
		}
		for _, q := range []float64{0.001, 0.5, 0.9, 0.99, 0.999, 1} {
			want := all[int(math.Ceil(q*float64(len(all))))-1]
			if got := h.quantile(q); (got - want).Abs() > want/100 {
				t.Fatalf("quantile %v of %d values is %d, want %d", q, len(all), got, want)
			}
		}
	}
}

func TestLatencyNamesItsPercentiles(t *testing.T) {
	var h histogram
	for i := range 1000 {
		h.add(time.Duration(i/10 + i/998*10 + i/999*10))
	}
	got := h.latency()
	if want := (Latency{Mean: got.Mean, P50: 49e-9, P90: 89e-9, P99: 98e-9, P999: 109e-9, P9999: 119e-9, Max: 119e-9}); got != want || math.Abs(got.Mean-49.53e-9) > 1e-15 {
		t.Errorf("got %+v", got)
	}
}
