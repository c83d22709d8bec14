package bench

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
)

// measure runs one benchmark with settled options.
func measure(ctx context.Context, m *peerlane.Manager, targets []*target, o Options) (*Result, error) {
	count := len(targets)
	if !o.Host {
		count = max(count, len(o.GPUs))
	} else if err := fitsHost(int64(count) * int64(o.Depth) * o.Block); err != nil {
		return nil, err
	}
	streams := make([]*stream, count)
	for i := range streams {
		streams[i] = &stream{manager: m, target: targets[i%len(targets)], options: o}
		// Runs repeat their offsets, as fio's do, so a cache under the drive favours neither.
		streams[i].random.Seed(uint64(i), uint64(o.Block))
		defer streams[i].close()
		if err := streams[i].open(ctx, o.GPUs[i%len(o.GPUs)]); err != nil {
			return nil, err
		}
	}

	r := &Result{
		Write: o.Write, Random: o.Random, Block: o.Block, Depth: o.Depth,
		Reasons: []string{}, StepDowns: []peerlane.Reason{}, Warnings: []string{},
	}
	took, err := r.clock(ctx, streams, o)
	var latencies histogram
	for _, s := range streams {
		r.add(s, took)
		latencies.merge(&s.latencies)
	}
	if r.Interrupted = err != nil; r.Interrupted && (!errors.Is(err, ctx.Err()) || r.Bytes == 0) {
		return nil, err
	}
	if err := r.took(o.Route); err != nil {
		return nil, err
	}
	r.Requests, r.Seconds, r.Latency = latencies.count, took.Seconds(), latencies.latency()
	r.BytesPerSecond, r.IOPS = float64(r.Bytes)/r.Seconds, float64(r.Requests)/r.Seconds
	r.CPUSecondsPerGiB = r.CPUSeconds / float64(r.Bytes) * (1 << 30)
	r.LimitBytesPerSecond = liveLimit(streams)
	for _, t := range targets {
		r.Warnings = append(r.Warnings, t.warnings()...)
	}
	r.Warnings = slices.Compact(r.Warnings)
	if limit := r.LimitBytesPerSecond; limit != nil && r.BytesPerSecond > *limit {
		r.Warnings = append(r.Warnings, "this is faster than the links allow: they are emulated, or the bytes did not all cross them")
	}
	return r, err
}

// fitsHost refuses buffers that would end in the kernel killing somebody.
func fitsHost(bytes int64) error {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) == nil && uint64(bytes) > info.Totalram*uint64(info.Unit)/2 {
		return unfit{fmt.Errorf("%d bytes in flight are more than half of this machine's memory", bytes)}
	}
	return nil
}

// clock runs the streams side by side, and records what the process spends
// meanwhile. The first to fail stops the others.
func (r *Result) clock(ctx context.Context, streams []*stream, o Options) (took time.Duration, err error) {
	group, running := errgroup.WithContext(ctx)
	r.CPUSeconds, r.Allocations = spent(func() {
		start := time.Now()
		for _, s := range streams {
			group.Go(func() error {
				if err := s.run(running, start, o.Duration); err != nil || !o.Write {
					return err
				}
				return s.file.Sync()
			})
		}
		err = group.Wait()
		took = time.Since(start)
	})
	return took, err
}

// spent returns what the whole process spends while work runs.
func spent(work func()) (cpuSeconds float64, allocations uint64) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	cpu := cpuTime()
	work()
	cpu = cpuTime() - cpu
	runtime.ReadMemStats(&after)
	return cpu.Seconds(), after.Mallocs - before.Mallocs
}

// cpuTime covers every thread, io_uring's workers among them.
func cpuTime() time.Duration {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// took checks that the figures are those of the route that was asked for.
func (r *Result) took(want peerlane.Route) error {
	var others []string
	for route := range r.Routes.All {
		if route == want || want == "" {
			return nil
		}
		others = append(others, string(route))
	}
	text := fmt.Sprintf("every byte went %s, not %s", strings.Join(others, " or "), want)
	return unfit{errors.New(strings.Join(append([]string{text}, r.Reasons...), "; "))}
}
