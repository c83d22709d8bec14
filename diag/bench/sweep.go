package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/internal/display"
)

// Point is one route at one block size. It has a Result, or else an Err that
// says why it could not run.
type Point struct {
	Route  peerlane.Route
	Block  int64
	Result *Result
	Err    error

	_ struct{}
}

// MarshalJSON gives "route", "block", and either the result's fields or "not_run".
func (p Point) MarshalJSON() ([]byte, error) {
	run := struct {
		Route  peerlane.Route `json:"route"`
		Block  int64          `json:"block"`
		NotRun string         `json:"not_run,omitempty"`
		*Result
	}{Route: p.Route, Block: p.Block, Result: p.Result}
	if p.Err != nil {
		run.NotRun = p.Err.Error()
	}
	return json.Marshal(run)
}

// Sweep runs every route at every block size on the same files, in place of
// options.Route and options.Block. A point that this machine or these files rule
// out gets an Err. Any other failure ends the sweep, which returns the points so far.
//
// With no routes, it takes all that options.Policy and options.Host allow. With no
// blocks, it takes the powers of four from 4 KiB to 4 MiB.
func Sweep(ctx context.Context, options Options, routes []peerlane.Route, blocks []int64) (points []Point, err error) {
	if len(routes) == 0 {
		if routes, err = options.allowedRoutes(); err != nil {
			return nil, err
		}
	}
	if len(blocks) == 0 {
		blocks = []int64{4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20}
	}
	series := make([][]Options, len(routes))
	for i, route := range routes {
		for _, block := range blocks {
			options.Route, options.Block = route, block
			o, err := options.settle()
			if err != nil {
				return nil, err
			}
			series[i] = append(series[i], o)
		}
	}
	targets, err := openTargets(options, slices.Max(blocks))
	if err != nil {
		return nil, err
	}
	defer closeTargets(targets)
	for _, runs := range series {
		more, err := sweepRoute(ctx, targets, runs)
		if points = append(points, more...); err != nil {
			return points, err
		}
	}
	return points, nil
}

func (o Options) allowedRoutes() ([]peerlane.Route, error) {
	// A manager settles a policy that is left to the environment.
	m, err := peerlane.New(&peerlane.Options{Policy: o.Policy})
	if err != nil {
		return nil, err
	}
	defer m.Close()
	switch policy := m.Policy(); {
	case o.Host && policy == peerlane.PolicyP2P:
		return nil, fmt.Errorf("%w: the buffer is host memory", peerlane.ErrNoPeerToPeer)
	case o.Host:
		return []peerlane.Route{peerlane.Host}, nil
	case policy == peerlane.PolicyP2P:
		return []peerlane.Route{peerlane.Direct, peerlane.Relay}, nil
	case policy == peerlane.PolicyStaged:
		return []peerlane.Route{peerlane.Staged}, nil
	}
	return []peerlane.Route{peerlane.Direct, peerlane.Relay, peerlane.Staged, peerlane.Host}, nil
}

func sweepRoute(ctx context.Context, targets []*target, runs []Options) (points []Point, err error) {
	m, err := peerlane.New(&peerlane.Options{Policy: runs[0].Policy})
	if err != nil {
		return nil, err
	}
	defer m.Close()
	for _, o := range runs {
		result, err := measure(ctx, m, targets, o)
		if err != nil && !ruledOut(err) {
			return points, err
		}
		points = append(points, Point{Route: o.Route, Block: o.Block, Result: result, Err: err})
	}
	return points, nil
}

func ruledOut(err error) bool {
	return errors.Is(err, peerlane.ErrNoGPU) || errors.Is(err, peerlane.ErrNoPeerToPeer) ||
		errors.Is(err, peerlane.ErrOutOfMemory) || errors.As(err, new(unfit))
}

// Notes gives each reason and warning of a sweep once, as a line that is fit for a
// terminal. It leaves out the step down that a route was measured by.
func Notes(points []Point) (notes []string) {
	note := func(text string) {
		if text = display.Printable(text); !slices.Contains(notes, text) {
			notes = append(notes, text)
		}
	}
	for _, p := range points {
		if p.Err != nil {
			what := string(p.Route)
			if slices.ContainsFunc(points, func(q Point) bool {
				return q.Route == p.Route && (q.Err == nil || q.Err.Error() != p.Err.Error())
			}) {
				what += " at " + display.Size(p.Block)
			}
			note(fmt.Sprintf("%s: not run: %v", what, p.Err))
			continue
		}
		for _, reason := range p.Result.StepDowns {
			if reason.Code != "policy" && reason.Code != "unregistered" {
				note(fmt.Sprintf("%s: %s", p.Route, reason.Text))
			}
		}
		for _, warning := range p.Result.Warnings {
			note("warning: " + warning)
		}
	}
	return notes
}
