package bench

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"
)

const tick = time.Microsecond

// simulate returns an instrument on a clock that ticks at each poll. arrival says
// when the reply to a message comes, or is negative for never.
func simulate(t *testing.T, slots int, arrival func(number int64, sent time.Duration) time.Duration) *instrument {
	type reply struct {
		slot int
		at   time.Duration
	}
	var now time.Duration
	var flying []reply
	in := &instrument{slots: make([]awaited, slots), patience: 200 * time.Millisecond, now: func() time.Duration { return now }}
	in.send = func(slot int, due time.Duration) error {
		if now < due || slices.ContainsFunc(flying, func(r reply) bool { return r.slot == slot }) {
			t.Fatalf("message %d, due at %v, went at %v with %v under way", in.sent, due, now, flying)
		}
		if at := arrival(in.sent, now); at >= 0 {
			flying = append(flying, reply{slot, at})
		}
		return nil
	}
	in.poll = func(slots []int) ([]int, error) {
		for now += tick; len(flying) > 0 && flying[0].at <= now; flying = flying[1:] {
			slots = append(slots, flying[0].slot)
		}
		return slots, nil
	}
	return in
}

func TestInstrumentKeepsItsRateAndCountsLosses(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var lost int64
	in := simulate(t, 32, func(number int64, sent time.Duration) time.Duration {
		if number == 999 || random.IntN(10) == 0 {
			lost++
			return -1
		}
		return sent + 250*tick
	})
	sent, err := in.run(t.Context(), 10_000, math.MaxInt64, 100*time.Millisecond)
	if err != nil || sent != 1000 || in.trips.count != sent-lost || in.trips.longest > 251*tick || in.trips.quantile(0.001) < 247*tick {
		t.Errorf("%d sent, %d lost, %d answered in %+v: %v", sent, lost, in.trips.count, in.trips.latency(), err)
	}
}

// A closed loop would show a stall in one round trip only.
func TestInstrumentCountsAStallAgainstAllThatItDelays(t *testing.T) {
	in := simulate(t, 4, func(_ int64, sent time.Duration) time.Duration {
		if sent >= 40*time.Millisecond {
			sent = max(sent, 60*time.Millisecond)
		}
		return sent + 5*tick
	})
	sent, err := in.run(t.Context(), 10_000, math.MaxInt64, 100*time.Millisecond)
	if p90 := in.trips.quantile(0.9); err != nil || sent != 1000 || in.trips.count != sent || (p90-10*time.Millisecond).Abs() > time.Millisecond {
		t.Errorf("%d sent, %d answered in %+v: %v", sent, in.trips.count, in.trips.latency(), err)
	}
}

func TestInstrumentGivesUpOnASilentRing(t *testing.T) {
	for _, answered := range []int64{0, 20} {
		in := simulate(t, 8, func(number int64, sent time.Duration) time.Duration {
			return map[bool]time.Duration{true: sent, false: -1}[number < answered]
		})
		// The run is over sooner than the instrument's patience.
		sent, err := in.run(t.Context(), 10_000, math.MaxInt64, 50*time.Millisecond)
		if err == nil || !strings.Contains(err.Error(), "no reply") || sent != answered+7 {
			t.Errorf("%d sent with %d answered: %v", sent, answered, err)
		}
	}
}
