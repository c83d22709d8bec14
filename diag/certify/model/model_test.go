package model

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/nvme"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func onHost(t *testing.T, origin Origin) Options {
	m := must(peerlane.New(&peerlane.Options{Policy: peerlane.PolicyAuto}))
	dir := t.TempDir()
	t.Cleanup(func() {
		if left := must(os.ReadDir(dir)); m.Close() != nil || len(left) > 0 {
			t.Errorf("the manager does not close, or files are left: %v", left)
		}
	})
	return Options{
		Manager: m, Route: peerlane.Host, Buffers: []*peerlane.Buffer{must(m.AllocHost(MinSize)), must(m.AllocHost(MinSize))},
		Witness: must(m.AllocHost(100_000)), Dir: dir, Origin: origin, Size: MinSize, Seed: 7, Steps: 4 * Round,
	}
}

// Each fault is done once, after the calls of the first step that it suits, and must be blamed on that step.
func TestFaultsShow(t *testing.T) {
	flip := func(m *model, at int64) {
		var b [1]byte
		must(m.file.plain.ReadAt(b[:], at))
		must(m.file.plain.WriteAt([]byte{^b[0]}, at))
	}
	cancel := func(s *step, t *transfer) {
		s.stop, t.done = byTimer, peerlane.Completion{Err: context.Canceled}
	}
	for name, c := range map[string]struct {
		write bool
		want  string
		do    func(m *model, s *step, t *transfer) bool
	}{
		"a wrong byte is read": {false, "buffer", func(m *model, _ *step, t *transfer) bool {
			m.Buffers[t.buffer].Bytes()[t.bufferAt+t.done.Bytes-1]++
			return true
		}},
		"a read spills": {false, "buffer", func(m *model, _ *step, t *transfer) bool {
			m.Buffers[t.buffer].Bytes()[t.bufferAt+t.done.Bytes]++
			return true
		}},
		"a wrong byte is written": {true, "the file is wrong", func(m *model, _ *step, t *transfer) bool { flip(m, t.to-1); return true }},
		"a write spills":          {true, "the file is wrong", func(m *model, _ *step, t *transfer) bool { flip(m, t.from-1); return true }},
		"the end goes unreported": {false, "and EOF", func(_ *model, _ *step, t *transfer) bool {
			short := t.done.Err != nil
			t.done.Err = nil
			return short
		}},
		"an unasked cancel": {true, "failed after", func(_ *model, _ *step, t *transfer) bool { t.done.Err = context.Canceled; return true }},
		"another route": {true, "on the host route", func(_ *model, _ *step, t *transfer) bool {
			t.done.Routes = peerlane.Routes{Direct: t.done.Bytes}
			return true
		}},
		"the file is too long": {true, "the file has", func(m *model, s *step, _ *transfer) bool {
			return m.file.plain.Truncate(max(m.file.size(), s.end)+1) == nil
		}},
		"a cancel leaves a third value": {true, "neither the old", func(m *model, s *step, t *transfer) bool {
			if t.to > m.file.size() || m.file.want[t.from] == ^t.data[0] {
				return false
			}
			cancel(s, t)
			flip(m, t.from)
			return true
		}},
		"a cancel leaves a gap": {true, "which nobody wrote", func(m *model, s *step, t *transfer) bool {
			if t.to-2 < max(t.from, m.file.size()) {
				return false
			}
			cancel(s, t)
			must(m.file.plain.WriteAt([]byte{0}, t.to-2))
			return true
		}},
	} {
		t.Run(name, func(t *testing.T) {
			m, at := must(newModel(onHost(t, Opened))), 0
			m.perform = func(ctx context.Context, s *step) error {
				err := m.makeCalls(ctx, s)
				first := s.calls[0][0]
				if alone := len(s.calls) == 1 && len(s.calls[0]) == 1 && s.stop == "" && s.job == nil; at == 0 && alone &&
					first.write == c.write && first.from > 0 && first.done.Bytes > 0 && c.do(m, s, first) {
					at = m.step
				}
				return err
			}
			err := m.run(t.Context())
			if err == nil || !strings.HasPrefix(err.Error(), fmt.Sprintf("seed 7, step %d: ", at)) || !strings.Contains(err.Error(), c.want) {
				t.Errorf("after a fault in step %d: %v", at, err)
			}
		})
	}
}

// A write that patches its sector puts back what it read, over the neighbour's newer bytes.
func TestPatchedSectorShows(t *testing.T) {
	m := must(newModel(onHost(t, Adopted)))
	m.perform = func(ctx context.Context, s *step) error {
		err := m.makeCalls(ctx, s)
		for spot := range s.job.spots {
			if spot = spot.within(span{0, m.file.size()}); spot.length() > 0 {
				must(m.file.plain.WriteAt(m.file.want[spot.from:spot.to], spot.from))
			}
		}
		return err
	}
	err := m.run(t.Context())
	if text := fmt.Sprint(err); !strings.Contains(text, "where the neighbour wrote") && !strings.Contains(text, "the neighbour: it wrote") {
		t.Error(err)
	}
}

func TestNeighbourFindsItsFaults(t *testing.T) {
	file := must(os.CreateTemp(t.TempDir(), ""))
	defer file.Close()
	must(file.WriteString("ab\x00d"))
	p := &program{file: file, room: make([]byte, 64)}
	var o outcome
	if err := p.pass(&job{Size: 1, Watch: [][2]int64{{1, 9}}}, &o); err == nil || !strings.Contains(err.Error(), "over byte 2") {
		t.Errorf("a gap: %v", err)
	}
	j := &job{Size: 4, Spots: [][2]int64{{1, 3}}}
	if err := errors.Join(p.pass(j, &o), p.pass(j, &o)); err != nil {
		t.Fatal(err)
	}
	must(file.WriteAt([]byte{1}, 2))
	if err := p.pass(j, &o); err == nil || !strings.Contains(err.Error(), "finds 02 01") {
		t.Errorf("a lost write: %v", err)
	}
}

func TestASeedFixesTheSteps(t *testing.T) {
	for _, origin := range []Origin{Opened, Adopted, Temporary, Created} {
		var runs [2][]string
		for i := range runs {
			m, last := must(newModel(onHost(t, origin))), 0
			m.perform = func(ctx context.Context, s *step) error {
				if m.step > last {
					runs[i], last = append(runs[i], s.String()), m.step
				}
				return m.makeCalls(ctx, s)
			}
			if err := m.run(t.Context()); err != nil {
				t.Fatal(origin, err)
			}
		}
		if len(runs[0]) != 4*Round || !slices.Equal(runs[0], runs[1]) {
			t.Errorf("%s: runs of %d and %d steps differ", origin, len(runs[0]), len(runs[1]))
		}
	}
}

func TestReadOnlyWritesNothing(t *testing.T) {
	o := onHost(t, Adopted)
	o.ReadOnly = true
	if r := must(Run(t.Context(), o)); o.Manager.Counters().Write.Requests > 0 || r.Read.Host < 4<<20 || r.Short == 0 {
		t.Errorf("%+v", r)
	}
}

func TestRefusals(t *testing.T) {
	for name, change := range map[string]func(*Options){
		"no buffer":      func(o *Options) { o.Buffers = nil },
		"a small buffer": func(o *Options) { o.Buffers[1] = o.Witness },
		"a small file":   func(o *Options) { o.Size = MinSize - 1 },
		"no steps":       func(o *Options) { o.Steps = 0 },
		"no origin":      func(o *Options) { o.Origin = "" },
		"no witness":     func(o *Options) { o.Witness = nil },
		"read-only":      func(o *Options) { o.ReadOnly = true },
	} {
		o := onHost(t, Created)
		change(&o)
		if _, err := Run(t.Context(), o); !errors.Is(err, peerlane.ErrInvalid) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestShares(t *testing.T) {
	const k, m = 1 << 10, 1 << 20
	buffers := onHost(t, Opened).Buffers
	volume := &nvme.Volume{OffsetAlign: 512, MemoryAlign: 4, BlockSize: 16 * k}
	request := func(buffer int, from, to, shift int64) peerlane.Request {
		// The offset is never used, so it need not lie in the buffer.
		return peerlane.Request{Buffer: buffers[buffer], FileOffset: from, Length: to - from, BufferOffset: from + shift - int64(buffers[buffer].Pointer())}
	}
	halves := []peerlane.Request{request(0, 3*m+1, 4*m+5, 0), request(0, 2*m-3, 3*m+1, 0)}
	ordinary := RuleFor(volume, 0, true, false)
	for name, c := range map[string]struct {
		rule     Rule
		requests []peerlane.Request
		merge    bool
		moved    []int64
		want     []Share
	}{
		"neighbours":   {ordinary, halves, true, nil, []Share{{Ragged: 5, InPlace: m - 16*k}, {Ragged: 3, InPlace: m}}},
		"not merged":   {ordinary, halves, false, nil, []Share{{Ragged: m + 4}, {Ragged: m + 4}}},
		"cancelled":    {ordinary, halves, true, []int64{0, 2}, []Share{{}, {Ragged: 2}}},
		"two buffers":  {ordinary, []peerlane.Request{request(0, 0, m, 0), request(1, m, 2*m, 0)}, true, nil, []Share{{Ragged: m}, {Ragged: m}}},
		"out of step":  {ordinary, []peerlane.Request{request(0, 0, 3*m, 1)}, false, nil, []Share{{Ragged: m}}},
		"over the end": {RuleFor(volume, 3*m+4*k, true, false), []peerlane.Request{request(0, 0, 6*m, 0)}, false, nil, []Share{{Ragged: 2 * m, InPlace: 4 * m}}},
		"a draft":      {RuleFor(volume, 1, true, true), []peerlane.Request{request(0, 1, 48*k+1, 0)}, false, nil, []Share{{Ragged: 16 * k, InPlace: 32 * k}}},
		"a read":       {RuleFor(volume, 1, false, false), []peerlane.Request{request(0, 1, 48*k+1, 0)}, false, nil, []Share{{InPlace: 44 * k}}},
	} {
		for i := len(c.moved); i < len(c.requests); i++ {
			c.moved = append(c.moved, c.requests[i].Length)
		}
		if got := c.rule.Shares(c.requests, c.moved, c.merge); !slices.Equal(got, c.want) {
			t.Errorf("%s: %+v, want %+v", name, got, c.want)
		}
	}
}
