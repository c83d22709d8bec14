package certify

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/bench"
	"github.com/peerlane/peerlane/diag/certify/model"
)

// measure adds the speed of 1 MiB sequential requests to a trial.
func (s *setup) measure(ctx context.Context, t *Trial, size int64, duration time.Duration) error {
	o := bench.Options{
		Paths: []string{s.scratch.dir}, Write: s.direction == Write, Route: s.route,
		Block: 1 << 20, Depth: int(min(16, size>>20)), Size: size, Duration: duration,
	}
	if t.GPU != nil {
		o.GPUs = []int{*t.GPU}
		if s.route == peerlane.Host { // a unified-memory GPU's own buffer
			o.Route, o.Policy = "", peerlane.PolicyAuto
		}
	}
	// A write makes its own file. A read borrows ours, which a failed check may have left short.
	borrowed := fmt.Sprintf("/proc/self/fd/%d", s.scratch.Fd())
	if !o.Write {
		o.Paths[0] = borrowed
		if err := s.scratch.fill(ctx, &image{end: size, background: pattern(rand.Uint64())}); err != nil {
			return err
		}
	}
	result, err := bench.Run(ctx, o)
	if err != nil {
		return t.record("speed", peerlane.Routes{}, err)
	}
	for _, warning := range result.Warnings {
		t.Warnings = append(t.Warnings, strings.Replace(warning, borrowed, s.scratch.dir, 1))
	}
	err = s.judgeRoute(peerlane.Summary{Bytes: result.Bytes, Routes: result.Routes, Reasons: result.StepDowns}, model.Share{InPlace: result.Bytes})
	if err == nil {
		t.BytesPerSecond = &result.BytesPerSecond
	}
	return t.record("speed", result.Routes, err)
}
