package uring

import (
	"bytes"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
)

// readsFixed reads the start of a file, and reports whether that used a fixed buffer.
func readsFixed(t *testing.T, q *Queue, file File, region *Region, address uintptr, want []byte) bool {
	t.Helper()
	op := &Op{File: file, Region: region}
	op.AddMemory(address, int64(len(want)))
	sqe := &q.ring.sqes[q.ring.tail%uint32(len(q.ring.sqes))]
	q.Push(op)
	fixed := sqe.Opcode == sys.UringOpReadFixed
	for len(q.Collect(nil, true)) == 0 {
	}
	if op.Err != nil || !bytes.Equal(sys.Bytes(address, int64(len(want))), want) {
		t.Fatalf("%d bytes into %#x: %v", len(want), address, op.Err)
	}
	return fixed
}

func fixedFixture(t *testing.T, size int64) (*Queue, []byte, File, uintptr, *Region) {
	q := newQueue(testRing(t), 8, 0)
	if !q.ring.hasTable {
		t.Skip("sparse tables need Linux 5.19")
	}
	data, cached, _ := queueFixture(t, 2*MaxFixed)
	direct, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", cached.FD), os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		t.Fatal(err)
	}
	memory, err := sys.MapHost(size)
	if err != nil {
		t.Fatal(err)
	}
	region := NewRegion(memory, size)
	t.Cleanup(func() { region.Release(); sys.Unmap(memory, size); direct.Close() })
	return q, data, File{int(direct.Fd()), 4096}, memory, region
}

func TestAnOpsShapeAloneChoosesAFixedBuffer(t *testing.T) {
	q, data, file, memory, region := fixedFixture(t, blockSize+8192)
	for range 2 {
		for _, c := range []struct {
			at     uintptr
			length int
			fixed  bool
		}{{0, 4096, true}, {4096, MaxFixed, true}, {0, MaxFixed + 4096, false}, {512, 8192, false}, {blockSize - 4096, 8192, false}} {
			if readsFixed(t, q, file, region, memory+c.at, data[:c.length]) != c.fixed {
				t.Errorf("%+v", c)
			}
		}
	}
	if region.Release(); table.locked != 0 || readsFixed(t, q, file, region, memory, data[:4096]) {
		t.Error("still registered after Release")
	}
}

func TestBlocksPastTheTableOrTheLimitGoUnregistered(t *testing.T) {
	q, data, file, memory, region := fixedFixture(t, (tableSize+2)*blockSize)
	want, got := min(tableSize, lockBudget()/blockSize), int64(0)
	for block := range uintptr(tableSize + 2) {
		if readsFixed(t, q, file, region, memory+block*blockSize, data[:4096]) {
			got++
		}
	}
	if got != want {
		t.Errorf("%d blocks were registered, want %d", got, want)
	}
}
