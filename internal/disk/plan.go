package disk

import (
	"cmp"
	"context"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/route"
)

// Plan chooses a read's route as Transfer would, proofs included, and yields the
// chunks that it would be cut into if nothing were cached, without moving it.
func (e *Engine) Plan(ctx context.Context, q Request, yield func(*dmaplan.Request)) (tally route.Tally, err error) {
	if err := e.check(&q, false); err != nil {
		return tally, err
	}
	q.Order = Unordered // the file as it is now
	err = e.Scope.Run(ctx, func(ctx context.Context) (err error) {
		g, pieces := &group{}, (&request{Request: q}).scatter(nil, nil)
		if err := g.begin(origin{ctx: ctx}, pieces); err != nil {
			return err
		}
		var ranges []dmaplan.Range
		for _, r := range pieces {
			tally.Add(&r.result.Tally)
			ranges = append(ranges, r.Range)
		}
		for planned := range g.planner.Plan(ranges) {
			for _, s := range planned.Segments {
				tally.Count(planned.Route, s.Cause, s.Length)
			}
			yield(planned)
		}
		for _, r := range pieces {
			r.group = g
			r.conclude()
			err = cmp.Or(err, r.result.Err)
		}
		return err
	})
	return tally, err
}
