//go:build e2e

package faults

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/tests/rigtest"
)

// crawl is a speed at which no read of a sample ends before its fault, on the slowest host.
const crawl = 512 << 10

// inFlight is a read of the sample on each route, and one by the command, on throttled drives.
type inFlight struct {
	requests        []peerlane.Request
	wantLoadFailure func(words ...string)

	running sync.WaitGroup
	ends    []peerlane.Completion
}

// longLoad returns arguments for more reads of a sample than the command gives the drives at once.
func (v volume) longLoad(path string) []string {
	return append([]string{"--route", "p2p", "--length", fmt.Sprint(size)}, slices.Repeat([]string{path}, 4+4*len(v.bays))...)
}

func startReads(t *testing.T, ways []way, v volume, path string, command bool) *inFlight {
	r := &inFlight{ends: make([]peerlane.Completion, len(ways))}
	for _, w := range ways {
		q := w.open(t, path)
		w.wantWorking(t, q)
		w.wipe(t)
		r.requests = append(r.requests, q)
	}
	t.Cleanup(r.running.Wait)
	v.throttle(t, crawl)
	if command {
		r.wantLoadFailure = startLoad(t, v.longLoad(path)...)
		rigtest.Await(t, "the command's reads", func() bool { return v.reading() > 4 })
	}
	for i, w := range ways {
		batch := must(w.NewBatch(&peerlane.BatchOptions{Depth: 1}))
		check(t, batch.Read(t.Context(), r.requests[i:i+1]))
		r.running.Go(func() {
			defer batch.Close()
			must(batch.Wait(context.Background(), r.ends[i:i+1]))
			w.wantRead(t, r.ends[i].Result)
			// From here on, any change is late.
			w.wipe(t)
		})
	}
	rigtest.Await(t, "the reads", func() bool { return v.reading() >= len(ways) })
	return r
}

func wantNoLateDMA(t *testing.T, ways []way) {
	t.Helper()
	for _, w := range ways {
		w.wantFiller(t, "after the read had returned", -guard, size+guard)
	}
}

// reset writes to a file under each drive's directory in sysfs, and waits for what that does.
func (v volume) reset(t *testing.T, trigger string) {
	// QEMU finishes a queue's commands, at the drive's speed, before it deletes the queue.
	v.throttle(t, 6*crawl)
	for _, b := range v.bays {
		check(t, os.WriteFile(filepath.Join("/sys/block", b.Name(), trigger), []byte("1"), 0))
	}
}

func TestFaultsUnplugging(t *testing.T) {
	ways := newWays(t)
	for _, c := range []struct {
		name   string
		volume volume
		remove func(rigtest.Bay, testing.TB) (restore func())
	}{
		{"Surprise", ext4, rigtest.Bay.Yank},
		{"Monitor", raw, rigtest.Bay.Unplug},
		{"Sysfs", ext4, rigtest.Bay.Remove},
	} {
		t.Run(c.name, func(t *testing.T) {
			v := c.volume
			path, disk := v.sample(t), "/sys/block/"+v.bays[0].Name()
			r := startReads(t, ways, v, path, true)
			restore := c.remove(v.bays[0], t)
			// An orderly removal refuses new commands, and waits for the old.
			rigtest.Await(t, "the removal", func() bool { return strings.TrimLeft(attribute(disk, "size"), "0") == "" })
			v.throttle(t, 0)
			r.running.Wait()
			r.wantLoadFailure(path, "input/output error")

			for i, w := range ways {
				wantError(t, w.route, r.ends[i].Err, unix.EIO, path)
				if r.ends[i].Bytes == size {
					t.Errorf("%s: every byte was counted", w.route)
				}
				q := r.requests[i]
				for what, transfer := range map[string]func() (peerlane.Result, error){
					"read":  func() (peerlane.Result, error) { return w.Read(t.Context(), q) },
					"write": func() (peerlane.Result, error) { return w.Write(t.Context(), q) },
				} {
					result, err := transfer()
					// A raw drive's writes cannot be proven, and ext4 may have turned read-only.
					excused := what == "write" && (errors.Is(err, unix.EROFS) || v.dir == "" && errors.Is(err, peerlane.ErrNoPeerToPeer))
					if !excused {
						wantError(t, fmt.Sprint(w.route, ": a later ", what), err, unix.EIO, path)
					}
					if result.Bytes != 0 {
						t.Errorf("%s: a later %s counted %d bytes", w.route, what, result.Bytes)
					}
				}
				q.File.Close()
			}
			v.unmount(t)
			restore()
			wantNoLateDMA(t, ways)

			// The same managers use the drive again, by the same routes.
			if v.mount(t); v.dir == "" {
				path = v.device()
			}
			for _, w := range ways {
				w.wantWorking(t, w.open(t, path))
			}
		})
	}
}

func TestFaultsReset(t *testing.T) {
	ways := newWays(t)
	for _, c := range []struct {
		name, trigger string
		volume        volume
	}{{"Controller", "device/reset_controller", ext4}, {"Function", "device/device/reset", raid}} {
		t.Run(c.name, func(t *testing.T) {
			v := c.volume
			path := v.sample(t)
			r := startReads(t, ways, v, path, false)
			v.reset(t, c.trigger)
			v.throttle(t, 0)
			r.running.Wait()
			for i, w := range ways {
				// Linux sends the commands again, unless they have run out of tries.
				if end := r.ends[i]; end.Err != nil || end.Bytes != size {
					wantError(t, w.route, end.Err, unix.EIO, path)
				}
			}
			rigtest.Await(t, "idle drives", func() bool { return v.reading() == 0 })
			wantNoLateDMA(t, ways)
			for i, w := range ways {
				w.wantWorking(t, r.requests[i])
			}
		})
	}
}

// truncateLater returns once a truncation has ended, or holds the file and waits for its reads.
func truncateLater(t *testing.T, path string, length int64) (wait func()) {
	thread, done := make(chan int), make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		thread <- unix.Gettid()
		done <- os.Truncate(path, length)
	}()
	stack := fmt.Sprintf("/proc/self/task/%d/stack", <-thread)
	rigtest.Await(t, "the truncation", func() bool { return len(done) > 0 || strings.Contains(attribute(stack), "inode_dio_wait") })
	return func() { check(t, <-done) }
}

func TestFaultsTruncation(t *testing.T) {
	ways := newWays(t)
	each(t, []volume{ext4, raid}, func(t *testing.T, v volume) {
		// The new end lies ahead of the reads, and then behind them.
		for _, length := range []int64{3<<20 + 1<<19 + 777, 0} {
			path := v.sample(t)
			r := startReads(t, ways, v, path, length == 0)
			truncated := truncateLater(t, path, length)
			v.throttle(t, 0)
			truncated()
			// Another file may now get the blocks.
			store(t, v.path(t, "other"), blank)
			r.running.Wait()
			if length == 0 {
				r.wantLoadFailure(path)
			}
			for i, w := range ways {
				end := r.ends[i]
				wantError(t, w.route, end.Err, io.ErrUnexpectedEOF, path)
				if end.Bytes == size || length > 0 && end.Bytes != length {
					t.Errorf("%s: %d bytes of a file cut to %d", w.route, end.Bytes, length)
				}
				if result, err := w.Read(t.Context(), part(r.requests[i], max(length-777, 0), 8192)); err != io.EOF || result.Bytes != min(length, 777) {
					t.Errorf("%s: across the new end: %d bytes, %v", w.route, result.Bytes, err)
				}
			}
		}
	})
}
