package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/tests/standin"
)

const (
	gpuMemory  = "MiB of GPU memory"
	submitTime = "median µs"

	bufferCount, bufferSize = 10_000, 16 << 10
	largestArena            = 32 << 20
)

// costs measure our own memory and time, and no transfer's speed, so the stand-in GPU will do for them.
var costs = map[string]func(*contest, *peerlane.Manager, *peerlane.File) (figures, error){
	"buffers": (*contest).allocateMany, "submit": (*contest).submitBehind,
}

func (c *contest) costRows() []row {
	label := ""
	if c.noGPU != nil || standin.Present() {
		label = ", on the stand-in GPU"
	}
	return []row{{
		name: "buffers", work: "10,000 buffers of 16 KiB" + label, ours: c.inChild("buffers"),
		targets: []target{{gpuMemory, "≤", (1.1*bufferCount*bufferSize + largestArena) / (1 << 20), true}},
	}, {
		name: "submit", work: "submitting behind a busy stream" + label, ours: c.inChild("submit"),
		targets: []target{{submitTime, "<", 50, true}},
	}}
}

// inChild measures a cost in a new process, since only one that is starting can be given the stand-in.
func (c *contest) inChild(name string) side {
	return func() (got figures, err error) {
		path, err := c.small()
		if err != nil {
			return nil, err
		}
		var environment []string
		if c.noGPU != nil {
			if c.gpu != 0 {
				return nil, c.noGPU
			}
			environment = []string{"LD_LIBRARY_PATH=" + filepath.Join(c.programs, "standin")}
		}
		p, err := c.execute(environment, "/proc/self/exe", "-cost", name, "-gpu", fmt.Sprint(c.gpu), path)
		if err != nil {
			return nil, err
		}
		return got, json.Unmarshal([]byte(p.output), &got)
	}
}

// printCost is the child's work.
func (c *contest) printCost(name, path string) error {
	if costs[name] == nil {
		return fmt.Errorf("no cost %q", name)
	}
	m, file, err := c.open(func() (string, error) { return path, nil }, peerlane.PolicyAuto)
	if err != nil {
		return err
	}
	defer m.Close()
	got, err := costs[name](c, m, file)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(got)
}

// allocateMany counts memory as CUDA does, and then fills every buffer, to show that none overlap.
func (c *contest) allocateMany(m *peerlane.Manager, file *peerlane.File) (figures, error) {
	device, err := gpu.Open(c.gpu)
	if err != nil {
		return nil, err
	}
	defer device.Close()
	size, err := file.Size()
	if err != nil {
		return nil, err
	}
	requests, free := make([]peerlane.Request, bufferCount), device.FreeMemory()
	for i := range requests {
		requests[i] = peerlane.Request{File: file, FileOffset: int64(i) * bufferSize % size, Length: bufferSize, BypassCache: true}
		if requests[i].Buffer, err = m.Alloc(c.ctx, c.gpu, bufferSize); err != nil {
			return nil, err
		}
	}
	taken := free - device.FreeMemory()
	if taken < bufferCount*bufferSize && !device.Integrated {
		return nil, fmt.Errorf("free memory fell by only %d bytes; is another program using the GPU?", taken)
	}
	batch, err := m.NewBatch(nil)
	if err == nil {
		err = c.feed(batch, requests, len(requests))
	}
	for i := 0; i < len(requests) && err == nil; i++ {
		err = checkBuffer(requests[i].Buffer, requests[i].FileOffset)
	}
	return figures{gpuMemory: float64(taken) / (1 << 20)}, err
}

// fatal lets the stand-in's package, which also drives a real GPU, work outside a test.
type fatal struct{ testing.TB }

func (fatal) Helper()                           {}
func (fatal) Cleanup(func())                    {}
func (fatal) Fatal(args ...any)                 { log.Fatal(args...) }
func (fatal) Fatalf(format string, args ...any) { log.Fatalf(format, args...) }

// submitBehind times calls that each submit one read to a stream that is held until they have all returned.
func (c *contest) submitBehind(m *peerlane.Manager, file *peerlane.File) (figures, error) {
	const holds, calls, block, patience = 25, 8, 64 << 10, 10 * time.Second
	buffer, err := m.Alloc(c.ctx, c.gpu, calls*block)
	if err != nil {
		return nil, err
	}
	batch, err := m.NewBatch(nil)
	if err != nil {
		return nil, err
	}
	stream, done := standin.NewStream(fatal{}, c.gpu), make([]peerlane.Completion, 1)
	var times []float64
	// The first hold makes the pools and runs any proof, so it is released at once and does not count.
	for hold := range holds + 1 {
		release := stream.Occupy()
		if hold == 0 {
			release()
		}
		watchdog := time.AfterFunc(patience, release)
		for i := range int64(calls) {
			q := []peerlane.Request{{
				File: file, FileOffset: i * block, Buffer: buffer, BufferOffset: i * block, Length: block,
				Stream: stream.Handle, Order: peerlane.InStream, BypassCache: true,
			}}
			start := time.Now()
			err = errors.Join(err, batch.Read(c.ctx, q))
			times = append(times, time.Since(start).Seconds()*1e6)
		}
		if !watchdog.Stop() {
			err = errors.New("submitting waited for the stream")
		} else if hold > 0 && batch.Poll(done) > 0 {
			err = errors.Join(errors.New("a read ended while its stream was held"), done[0].Err)
		}
		release()
		for err == nil && batch.Outstanding() > 0 {
			if _, err = batch.Wait(c.ctx, done); err == nil {
				err = done[0].Err
			}
		}
		if err == nil {
			err = checkBuffer(buffer, 0)
		}
		if err != nil {
			return nil, err
		}
	}
	return figures{submitTime: median(times[calls:])}, nil
}
