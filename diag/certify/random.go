package certify

import (
	"context"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/certify/model"
)

// checkModel takes random steps, and returns the bytes that went in the trial's
// direction. A trial of reads writes nothing, since a path may work one way only.
func (s *setup) checkModel(ctx context.Context, seed uint64, steps int) (peerlane.Routes, error) {
	o := model.Options{
		Manager: s.manager, Route: s.route, Buffers: []*peerlane.Buffer{s.buffer},
		Dir: s.scratch.dir, Origin: model.Adopted, ReadOnly: s.direction == Read, Seed: seed, Steps: steps,
	}
	shared, err := model.Run(ctx, o)
	if o.ReadOnly {
		return shared.Read, err
	} else if err != nil {
		return shared.Write, err
	}
	// Only in a file of its own does a small write leave the page cache.
	if o.Witness, err = s.manager.AllocHost(1 << 20); err != nil {
		return shared.Write, err
	}
	defer o.Witness.Close()
	o.Origin, o.Steps = model.Temporary, (steps+1)/2
	own, err := model.Run(ctx, o)
	own.Write.Add(shared.Write)
	return own.Write, err
}
