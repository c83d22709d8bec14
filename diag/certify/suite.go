package certify

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
)

// suite is one run.
type suite struct {
	Options
	scratches []*scratch
	report    *Report
}

func (s *suite) onHost(ctx context.Context) error {
	m, err := peerlane.New(&peerlane.Options{Policy: peerlane.PolicyAuto})
	if err != nil {
		return err
	}
	defer m.Close()
	buffer, err := m.AllocHost(s.Size)
	if errors.Is(err, unix.ENOMEM) {
		err = obstacle{err}
	}
	s.try(ctx, nil, peerlane.Host, m, err, buffer)
	return ctx.Err()
}

// onGPU holds one buffer at a time, and nothing once it returns.
func (s *suite) onGPU(ctx context.Context, g *GPU, integrated bool) error {
	staged, err := peerlane.New(&peerlane.Options{Policy: peerlane.PolicyStaged})
	if err != nil {
		return err
	}
	defer staged.Close()
	// Policy p2p would refuse in words alone. Under auto, the code of the step
	// down tells an obstacle from a failed proof.
	peer, err := peerlane.New(&peerlane.Options{Policy: peerlane.PolicyAuto, PeerWrites: true})
	if err != nil {
		return err
	}
	defer peer.Close()

	buffer, err := staged.Alloc(ctx, g.Ordinal, s.Size)
	if integrated {
		s.try(ctx, g, peerlane.Host, staged, err, buffer)
		s.skipGPU(ctx, g, obstacle{errors.New("the GPU's memory is the host's, so it takes the host route")})
		return ctx.Err()
	}
	s.try(ctx, g, peerlane.Staged, staged, err, buffer)

	// Memory that has never been pinned, as a user of Wrap would have.
	unpinned, err := staged.Alloc(ctx, g.Ordinal, s.Size)
	if err == nil {
		buffer, err = peer.Wrap(unpinned.Pointer(), s.Size)
	}
	s.try(ctx, g, peerlane.Relay, peer, err, buffer, unpinned)

	if buffer, err = peer.Alloc(ctx, g.Ordinal, s.Size); err == nil {
		g.WindowBytes = new(buffer.WindowBytes())
	}
	s.try(ctx, g, peerlane.Direct, peer, err, buffer)
	return ctx.Err()
}

func (s *suite) skipGPU(ctx context.Context, g *GPU, why error) {
	for _, route := range []peerlane.Route{peerlane.Staged, peerlane.Relay, peerlane.Direct} {
		s.try(ctx, g, route, nil, why, nil)
	}
}

// try runs a route's trials on the first of the buffers, unless noBuffer says
// why there is none. It closes them before it measures speeds, which takes GPU
// memory and BAR space of its own.
func (s *suite) try(ctx context.Context, g *GPU, route peerlane.Route, m *peerlane.Manager, noBuffer error, buffers ...*peerlane.Buffer) {
	type attempt struct {
		setup
		trial Trial
		err   error
	}
	var attempts []*attempt
	for _, scratch := range s.scratches {
		for _, direction := range []Direction{Read, Write} {
			a := &attempt{setup{m, buffers[0], scratch, route, direction}, Trial{Directory: scratch.dir, Route: route, Direction: direction}, noBuffer}
			if g != nil {
				a.trial.GPU = new(g.Ordinal)
			}
			if a.err == nil {
				a.err = a.checkAll(ctx, &a.trial, &s.Options)
			}
			attempts = append(attempts, a)
		}
	}
	for _, buffer := range buffers {
		if buffer != nil {
			buffer.Close()
		}
	}
	for _, a := range attempts {
		if a.err == nil && s.Duration > 0 {
			a.err = a.measure(ctx, &a.trial, s.Size, s.Duration)
		}
		if ctx.Err() != nil {
			return
		}
		if a.trial.Outcome = outcomeOf(a.err); a.err != nil {
			a.trial.Reason = a.err.Error()
		}
		if s.report.add(a.trial); s.Progress != nil {
			s.Progress(a.trial)
		}
	}
}
