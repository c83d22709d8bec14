package modeltest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/certify/model"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/tests/standin"
)

// patience, for one step, only turns a hang into a failure.
const patience = 2 * time.Minute

// playSubject runs one case.
func playSubject(text string) error {
	var c Case
	if err := json.Unmarshal([]byte(text), &c); err != nil {
		return err
	}
	if c.Route != peerlane.Host {
		// Long enough for a copy to be late, and short enough for thousands.
		os.Setenv(string(standin.CopyDelayUS), "100")
		// Another user may be unable to load the libraries.
		if _, err := gpu.Count(); err != nil {
			return err
		}
	}
	if err := c.Limits.impose(); err != nil {
		return err
	}
	o := model.Options{
		Route: c.Route, Dir: c.Dir, Origin: c.Origin, Size: cmp.Or(c.Size, model.DefaultSize),
		Neighbour: neighbourProcess(c.Mapped), UseCache: true, Seed: c.Seed, Steps: c.Steps,
	}
	if err := equip(&o); err != nil {
		return err
	}

	var step atomic.Int64
	watchdog := time.AfterFunc(patience, func() {
		debug.SetTraceback("all")
		panic(fmt.Sprintf("seed %d, step %d hangs", c.Seed, step.Load()))
	})
	o.Progress = func(n int) {
		step.Store(int64(n))
		watchdog.Reset(patience)
	}
	report, err := model.Run(context.Background(), o)
	if err != nil {
		return err
	}
	summary, _ := json.Marshal(report)
	fmt.Printf("%s\n", summary)
	return errors.Join(covers(report, c), o.Manager.Close())
}

// equip gives the model a manager and buffers that lead to its route.
func equip(o *model.Options) (err error) {
	ctx, policy := context.Background(), peerlane.PolicyP2P
	switch o.Route {
	case peerlane.Staged:
		policy = peerlane.PolicyStaged
	case peerlane.Host:
		policy = peerlane.PolicyAuto
	}
	if o.Manager, err = peerlane.New(&peerlane.Options{Policy: policy}); err != nil {
		return err
	}
	// This one pins nothing. It lasts as long as the process.
	owner, err := peerlane.New(&peerlane.Options{Policy: peerlane.PolicyStaged})
	if err != nil {
		return err
	}
	for _, size := range []int64{2 << 20, o.Size, o.Size} {
		var b *peerlane.Buffer
		switch o.Route {
		case peerlane.Host:
			b, err = o.Manager.AllocHost(size)
		case peerlane.Relay:
			if b, err = owner.Alloc(ctx, 0, size); err == nil {
				b, err = o.Manager.Wrap(b.Pointer(), size)
			}
		default:
			b, err = o.Manager.Alloc(ctx, 0, size)
		}
		if err != nil {
			return err
		}
		o.Buffers = append(o.Buffers, b)
	}
	o.Witness, o.Buffers = o.Buffers[0], o.Buffers[1:]
	return nil
}

// covers fails a run that passed by leaving something out.
func covers(r model.Report, c Case) error {
	var read, written bool
	for route := range r.Read.All {
		read = read || route == c.Route
	}
	for route := range r.Write.All {
		written = written || route == c.Route
	}
	if !read || !written || r.Cancelled == 0 || r.Grown == 0 || r.Short == 0 || r.Beside == 0 {
		return errors.New("the run left out a route, cancels, growth, short reads or the neighbour")
	}
	return nil
}
