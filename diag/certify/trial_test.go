package certify

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/certify/model"
	"github.com/peerlane/peerlane/nvme"
)

// Each fault leaves the results as a sound transfer's, so only the bytes can give it away.
func TestSilentFaultsShow(t *testing.T) {
	m := must(peerlane.New(&peerlane.Options{Policy: peerlane.PolicyAuto}))
	defer m.Close()
	scratch := must(newScratch(t.TempDir(), minSize))
	defer scratch.Close()
	buffer := must(m.AllocHost(minSize))

	for _, direction := range []Direction{Read, Write} {
		s := &setup{m, buffer, scratch, peerlane.Host, direction}
		for _, sh := range shapes(direction, minSize, scratch.unit) {
			for _, fault := range []struct {
				name, want string
				distort    func(*peerlane.Request)
			}{
				{"none", "", func(*peerlane.Request) {}},
				{"dropped", "never delivered", func(q *peerlane.Request) { q.Length = 0 }},
				{"first byte dropped", "wrong in 1 bytes", func(q *peerlane.Request) { q.FileOffset++; q.BufferOffset++; q.Length-- }},
				{"early", "no transfer should have changed", func(q *peerlane.Request) { q.FileOffset -= 9; q.BufferOffset -= 9; q.Length += 9 }},
				{"misplaced", "is wrong in", func(q *peerlane.Request) { q.BufferOffset += 512 }},
			} {
				_, err := s.check(t.Context(), sh, func(ctx context.Context, requests []peerlane.Request, batched bool) ([]peerlane.Completion, error) {
					// The lowest range has guard bytes before it, and no neighbour.
					actual, lowest := slices.Clone(requests), 0
					for i, q := range actual {
						if q.FileOffset < actual[lowest].FileOffset {
							lowest = i
						}
					}
					fault.distort(&actual[lowest])
					done, err := s.move(ctx, actual, batched)
					done[lowest] = peerlane.Completion{}
					done[lowest].Result, done[lowest].Err = planned(ctx, s, requests[lowest])
					return done, err
				})
				want := fault.want
				if sh.name == "end-of-file" && direction == Write && fault.name == "dropped" {
					want = "the file has"
				}
				if (err == nil) != (want == "") || err != nil && (outcomeOf(err) != Failed || !strings.Contains(err.Error(), want)) {
					t.Errorf("%s %s, fault %s: %v", sh.name, direction, fault.name, err)
				}
			}
		}
	}
}

// planned returns what a sound transfer to or from host memory would.
func planned(ctx context.Context, s *setup, q peerlane.Request) (peerlane.Result, error) {
	if s.direction == Write {
		return peerlane.Result{Bytes: q.Length, Routes: peerlane.Routes{Host: q.Length}}, nil
	}
	_, result, err := s.manager.Plan(ctx, q)
	return result, err
}

func TestJudgeRoute(t *testing.T) {
	type routes = peerlane.Routes
	for _, c := range []struct {
		route peerlane.Route
		took  routes
		code  string
		want  Outcome
	}{
		{peerlane.Direct, routes{Direct: 100}, "", Passed},
		{peerlane.Direct, routes{Direct: 90, Relay: 10}, "unaligned", Passed},
		{peerlane.Direct, routes{Direct: 89, Relay: 11}, "unaligned", Failed},
		{peerlane.Direct, routes{Direct: 50, Relay: 50}, "no-window", Passed},
		{peerlane.Direct, routes{Relay: 100}, "bar-full", NotRun},
		{peerlane.Direct, routes{Relay: 100}, "unregistered", Failed},
		{peerlane.Direct, routes{Staged: 100}, "topology", NotRun},
		{peerlane.Direct, routes{Staged: 100}, "unproven", Failed},
		{peerlane.Direct, routes{Staged: 100}, "a-later-code", Failed},
		{peerlane.Direct, routes{Direct: 99, Staged: 1}, "module", Failed},
		{peerlane.Direct, routes{Host: 100}, "", Failed},
		{peerlane.Relay, routes{Relay: 100}, "unregistered", Passed},
		{peerlane.Relay, routes{Direct: 1, Relay: 99}, "unregistered", Failed},
		{peerlane.Relay, routes{Staged: 100}, "storage", NotRun},
		{peerlane.Relay, routes{Staged: 100}, "unproven", Failed},
		{peerlane.Staged, routes{Staged: 100}, "policy", Passed},
		{peerlane.Staged, routes{Direct: 100}, "", Failed},
		{peerlane.Host, routes{Staged: 100}, "module", Failed},
	} {
		moved := peerlane.Summary{Bytes: 100, Routes: c.took}
		for route, bytes := range c.took.All {
			if route == peerlane.Relay || route == peerlane.Staged {
				moved.Reasons = append(moved.Reasons, peerlane.Reason{Code: c.code, Text: c.code, Route: route, Bytes: bytes})
			}
		}
		if err := (&setup{route: c.route}).judgeRoute(moved, model.Share{InPlace: 90}); outcomeOf(err) != c.want {
			t.Errorf("%+v: %s: %v", c, outcomeOf(err), err)
		}
	}
}

func TestOnlyRaggedBytesMayBeStaged(t *testing.T) {
	staged := func(code string, bytes int64) peerlane.Reason {
		return peerlane.Reason{Code: code, Text: code, Route: peerlane.Staged, Bytes: bytes}
	}
	for _, route := range []peerlane.Route{peerlane.Direct, peerlane.Relay} {
		for _, c := range []struct {
			ragged  int64
			reasons []peerlane.Reason
			want    Outcome
		}{
			{10, []peerlane.Reason{staged("ragged", 10)}, Passed},
			{10, []peerlane.Reason{staged("ragged", 11)}, Failed},
			{10, []peerlane.Reason{staged("ragged", 9)}, Failed},
			{10, []peerlane.Reason{staged("ragged", 100)}, Failed},
			{10, nil, Failed},
			{0, []peerlane.Reason{staged("ragged", 1)}, Failed},
			{10, []peerlane.Reason{staged("storage", 10)}, Failed},
			{10, []peerlane.Reason{staged("ragged", 10), staged("storage", 90)}, Failed},
			{10, []peerlane.Reason{staged("storage", 100)}, NotRun},
			{100, []peerlane.Reason{staged("ragged", 100)}, NotRun},
		} {
			moved := peerlane.Summary{Bytes: 100, Reasons: c.reasons}
			for _, reason := range c.reasons {
				moved.Routes.Staged += reason.Bytes
			}
			if rest := 100 - moved.Routes.Staged; route == peerlane.Direct {
				moved.Routes.Direct = rest
			} else {
				moved.Routes.Relay = rest
				moved.Reasons = append(moved.Reasons, peerlane.Reason{Code: "unregistered", Route: route, Bytes: rest})
			}
			if err := (&setup{route: route}).judgeRoute(moved, model.Share{Ragged: c.ragged}); outcomeOf(err) != c.want {
				t.Errorf("%s, %+v: %s: %v", route, c, outcomeOf(err), err)
			}
		}
	}
	ragged := peerlane.Summary{Bytes: 100, Routes: peerlane.Routes{Staged: 100}, Reasons: []peerlane.Reason{staged("ragged", 100)}}
	if err := (&setup{route: peerlane.Staged}).judgeRoute(ragged, model.Share{Ragged: 100}); outcomeOf(err) != Failed {
		t.Errorf("ragged bytes on the staged route: %v", err)
	}
}

func TestShapesKeepTheirGuardsAndTryTheirRoute(t *testing.T) {
	m := must(peerlane.New(&peerlane.Options{Policy: peerlane.PolicyAuto}))
	defer m.Close()
	buffer := must(m.AllocHost(minSize))
	for size := int64(minSize); size <= 1<<30; size += 1 << 20 {
		if size > 70<<20 {
			size *= 2
		}
		for _, unit := range []int64{4096, 64 << 10} {
			for _, direction := range []Direction{Read, Write} {
				for _, sh := range shapes(direction, size, unit) {
					if !keepsItsGuards(sh, direction, size) {
						t.Fatalf("size %d, unit %d, %s: %+v", size, unit, direction, sh)
					}
					var lengths []int64
					for i, q := range sh.ranges {
						sh.ranges[i].Buffer, lengths = buffer, append(lengths, q.Length)
					}
					var total model.Share
					rule := model.RuleFor(&nvme.Volume{BlockSize: unit}, sh.fileSize, direction == Write, false)
					for _, share := range rule.Shares(sh.ranges, lengths, sh.batched) {
						total.Add(share)
					}
					if total.InPlace == 0 {
						t.Fatalf("size %d, unit %d: no byte of the %s %s can go direct", size, unit, sh.name, direction)
					}
				}
			}
		}
	}
}

func keepsItsGuards(sh shape, direction Direction, size int64) bool {
	// apart reports whether the ranges lie between two offsets and, if they land there, on no byte twice.
	apart := func(offset func(peerlane.Request) int64, from, to int64, land bool) bool {
		for _, q := range slices.SortedFunc(slices.Values(sh.ranges), func(a, b peerlane.Request) int { return int(offset(a) - offset(b)) }) {
			if offset(q) < from || q.Length <= 0 || offset(q)+q.Length > to {
				return false
			}
			if land {
				from = offset(q) + q.Length
			}
		}
		return true
	}
	fileEnd := sh.fileSize - guard
	if sh.name == "end-of-file" {
		fileEnd = sh.fileStart + sh.end - sh.start - guard
	}
	return sh.start >= 0 && sh.end <= size && len(sh.ranges) > 0 &&
		apart(func(q peerlane.Request) int64 { return q.FileOffset }, sh.fileStart+guard, fileEnd, true) &&
		apart(func(q peerlane.Request) int64 { return q.BufferOffset }, sh.start+guard, sh.end-guard, direction == Read)
}

func TestModelCheckNamesItsSeed(t *testing.T) {
	m := must(peerlane.New(&peerlane.Options{Policy: peerlane.PolicyAuto}))
	defer m.Close()
	scratch := must(newScratch(t.TempDir(), minSize))
	defer scratch.Close()
	for _, direction := range []Direction{Read, Write} {
		// Host memory cannot take the route that this setup claims.
		_, err := (&setup{m, must(m.AllocHost(minSize)), scratch, peerlane.Staged, direction}).checkModel(t.Context(), 42, 1)
		if outcomeOf(err) != Failed || !strings.HasPrefix(err.Error(), "seed 42, step 1: ") {
			t.Errorf("%s: %v", direction, err)
		}
	}
}
