package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/bench"
)

// The units of figures.
const (
	speed       = "GB/s"
	iops        = "IOPS"
	latency     = "mean µs"
	cpuPerRead  = "CPU µs per read"
	allocations = "allocations per 1000 requests"
)

const exitNoPeerToPeer = 3

// process is a program that has ended. Its usage includes its children's.
type process struct {
	output string
	peak   int64 // resident bytes
}

func (c *contest) execute(environment []string, program string, args ...string) (process, error) {
	// A child starts with its parent's peak of memory, so that is reset first.
	debug.FreeOSMemory()
	if err := os.WriteFile("/proc/self/clear_refs", []byte("5"), 0); err != nil {
		return process{}, err
	}
	command := exec.CommandContext(c.ctx, program, args...)
	// libcufile leaves a log in the working directory.
	command.Dir, command.Env = c.dir, append(os.Environ(), environment...)
	// fio must be left time to stop its own children.
	command.Cancel, command.WaitDelay = func() error { return command.Process.Signal(os.Interrupt) }, 5*time.Second
	var complaint strings.Builder
	command.Stderr = &complaint
	output, err := command.Output()
	if errors.Is(err, exec.ErrNotFound) {
		return process{}, fmt.Errorf("%s is not installed", program)
	} else if err != nil {
		lines := strings.Split(strings.TrimSpace(string(output)+"\n"+complaint.String()), "\n")
		return process{}, fmt.Errorf("%s (%w)", cmp.Or(lines[len(lines)-1], filepath.Base(program)), err)
	}
	return process{string(output), command.ProcessState.SysUsage().(*syscall.Rusage).Maxrss << 10}, nil
}

// executePeer takes any failure to mean that the peer cannot run here.
func (c *contest) executePeer(environment []string, program string, args ...string) (process, error) {
	p, err := c.execute(environment, program, args...)
	if err != nil {
		return p, notRun{err}
	}
	return p, nil
}

func (c *contest) peerlane(result any, args ...string) (process, error) {
	p, err := c.execute(nil, filepath.Join(c.programs, "..", "peerlane"), args...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == exitNoPeerToPeer {
		return p, notRun{err}
	} else if err != nil {
		return p, err
	}
	return p, json.Unmarshal([]byte(p.output), result)
}

// load is a closed loop of reads.
type load struct {
	file   source
	block  int64
	depth  int
	random bool
}

func (l load) String() string {
	block := fmt.Sprint(l.block>>10, " KiB")
	if l.block >= 1<<20 {
		block = fmt.Sprint(l.block>>20, " MiB")
	}
	return fmt.Sprintf("%s %s, depth %d", block, map[bool]string{false: "sequential", true: "random"}[l.random], l.depth)
}

// A reader runs a load for a time.
type reader func(time.Duration) (figures, error)

func (c *contest) timed(read reader) side {
	return func() (figures, error) { return read(c.duration) }
}

// bench is peerlane bench read, with every byte on the given route.
func (c *contest) bench(l load, route peerlane.Route) reader {
	checked := sync.OnceValue(func() error { return c.checkLoad(l, route) })
	return func(duration time.Duration) (figures, error) {
		path, err := l.file()
		if err != nil {
			return nil, err
		}
		args := []string{"bench", "read", "--json", fmt.Sprint("--block=", l.block), fmt.Sprint("--depth=", l.depth),
			fmt.Sprint("--random=", l.random), fmt.Sprint("--seconds=", duration.Seconds())}
		switch route {
		case peerlane.Host:
			args = append(args, "--host")
		case peerlane.Staged:
			args = append(args, fmt.Sprint("--gpu=", c.gpu), "--route=staged")
		default:
			args = append(args, fmt.Sprint("--gpu=", c.gpu), "--route=p2p")
		}
		var r bench.Result
		if _, err := c.peerlane(&r, append(args, path)...); err != nil {
			return nil, err
		}
		for taken := range r.Routes.All {
			if taken != route {
				return nil, notRun{fmt.Errorf("some bytes went %s, not %s %q", taken, route, r.Reasons)}
			}
		}
		return figures{
			speed: r.BytesPerSecond / 1e9, iops: r.IOPS, latency: r.Latency.Mean * 1e6,
			cpuPerRead: r.CPUSeconds * 1e6 / float64(r.Requests), allocations: 1000 * float64(r.Allocations) / float64(r.Requests),
		}, checked()
	}
}

// checkLoad moves one queue's worth of a load in this process, since peerlane bench compares no bytes.
func (c *contest) checkLoad(l load, route peerlane.Route) error {
	policy := peerlane.PolicyStaged
	if route == peerlane.Direct {
		policy = peerlane.PolicyP2P
	}
	m, file, err := c.open(l.file, policy)
	if err != nil {
		return err
	}
	defer m.Close()
	depth := min(int64(l.depth), c.size/l.block)
	buffer, err := c.allocate(m, route, depth*l.block)
	if err != nil {
		return err
	}
	batch, err := m.NewBatch(&peerlane.BatchOptions{NoMerge: true})
	if err != nil {
		return err
	}
	var requests []peerlane.Request
	for at := int64(0); at < buffer.Size(); at += l.block {
		requests = append(requests, peerlane.Request{File: file, FileOffset: at, Buffer: buffer, BufferOffset: at, Length: l.block, BypassCache: true})
	}
	if err := c.feed(batch, requests, l.depth); err != nil {
		return err
	}
	return checkBuffer(buffer, 0)
}
