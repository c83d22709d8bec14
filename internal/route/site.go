package route

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/nvme"
)

const (
	stagingLimit   = 256 << 20
	stagingPerLane = 32 << 20
	stagingStep    = 8 << 20
)

// relaySizes are tried in turn, for BARs that are short of room. The last
// still holds a whole block where the BAR's addresses are misaligned.
var relaySizes = []int64{32 << 20, 8 << 20, 4 << 20}

// site is a place where buffers live, a GPU or the host, with its pools.
type site struct {
	device  *gpu.Device // nil for the host
	node    int
	staging *pool

	// peer is nil until prepare has run; relay is set before it shows no obstacle.
	peer      atomic.Pointer[outcome]
	preparing signal
	relay     *pool

	// proven is set once any proof has passed, which shows that the windows
	// lead where they should.
	proven atomic.Bool
	proofs sync.Map // drive ID → *proof

	mutex    sync.Mutex
	cleanups []func() error
	streams  []*gpu.Stream // idle
}

// outcome is the answer to a question that has been asked.
type outcome struct{ obstacle *Reason }

var passed = &outcome{}

func newHostSite() *site {
	s := &site{node: -1}
	s.staging = &pool{limit: stagingLimit / slabSize, perLane: stagingPerLane / slabSize, grow: s.growStaging}
	return s
}

func newGPUSite(device *gpu.Device) *site {
	s := newHostSite()
	s.device, s.preparing = device, make(signal, 1)
	s.node = numaNode(filepath.Join("/sys/bus/pci/devices", device.Address.String()))
	s.onClose(device.Close)
	return s
}

// numaNode reads one device's node, which spares staged transfers the reading
// of the whole PCIe tree.
func numaNode(device string) int {
	text, _ := os.ReadFile(filepath.Join(device, "numa_node"))
	node, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return -1
	}
	return node
}

func (s *site) onClose(cleanup func() error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.cleanups = append(s.cleanups, cleanup)
}

func (s *site) close() error {
	var errs []error
	for _, stream := range s.streams {
		errs = append(errs, stream.Close())
	}
	for i := len(s.cleanups) - 1; i >= 0; i-- {
		errs = append(errs, s.cleanups[i]())
	}
	return errors.Join(errs...)
}

// mapHost returns host memory that drives and this site's GPU can both reach.
// It is our own mapping, because O_DIRECT can refuse what CUDA allocates.
func (s *site) mapHost(size int64) (region *nvme.Region, address uintptr, free func() error, err error) {
	if address, err = sys.MapHost(size); err != nil {
		return nil, 0, nil, fmt.Errorf("allocate %d bytes of host memory: %w", size, err)
	}
	sys.PreferNode(address, size, s.node)
	if s.device != nil {
		if err := s.device.RegisterHost(address, size); err != nil {
			sys.Unmap(address, size)
			return nil, 0, nil, err
		}
	}
	region = nvme.NewRegion(address, size)
	return region, address, func() (err error) {
		region.Release()
		if s.device != nil {
			err = s.device.UnregisterHost(address)
		}
		sys.Unmap(address, size)
		return err
	}, nil
}

func (s *site) growStaging() ([]*slab, error) {
	region, address, free, err := s.mapHost(stagingStep)
	if err != nil {
		return nil, err
	}
	s.onClose(free)
	return slabsOf(address, address, stagingStep, region), nil
}

func slabsOf(address, pointer uintptr, length int64, region *nvme.Region) (slabs []*slab) {
	for at := uintptr(0); int64(at)+slabSize <= length; at += slabSize {
		slabs = append(slabs, &slab{address: address + at, pointer: pointer + at, region: region})
	}
	return slabs
}

// prepare makes the relay pool, or returns what rules out peer-to-peer on this
// GPU. It runs before any buffer is pinned, so that buffers cannot take the BAR
// space that the pool needs. With again, an earlier failure is not final.
func (s *site) prepare(ctx context.Context, again bool) (*Reason, error) {
	known := s.peer.Load()
	if known == passed || known != nil && !again {
		return known.obstacle, nil
	}
	select {
	case s.preparing <- struct{}{}:
		defer func() { <-s.preparing }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if now := s.peer.Load(); now != known {
		return now.obstacle, nil
	}
	obstacle := s.makeRelay(ctx)
	if obstacle == nil {
		s.peer.Store(passed)
		return nil, nil
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	s.peer.Store(&outcome{obstacle})
	return obstacle, nil
}

func (s *site) makeRelay(ctx context.Context) (obstacle *Reason) {
	if !s.device.PeerToPeer {
		return noGPUDirect(s.device)
	}
	module, err := gpu.OpenModule()
	if err == nil {
		err = module.Ready()
		module.Close()
	}
	if err != nil {
		return &Reason{Code: CodeModule, Text: err.Error()}
	}
	for _, size := range relaySizes {
		if err = s.tryRelay(ctx, size); !errors.Is(err, gpu.ErrBARFull) && !errors.Is(err, gpu.ErrOutOfMemory) {
			break
		}
	}
	if err != nil {
		return pinReason(fmt.Sprintf("the relay pool on GPU %d", s.device.Ordinal), err)
	}
	return nil
}

func (s *site) tryRelay(ctx context.Context, size int64) error {
	pointer, err := s.device.Alloc(ctx, size)
	if err != nil {
		return err
	}
	allocation, err := gpu.Query(pointer)
	var p piece
	if err == nil {
		p, err = pinPiece(ctx, s.device, allocation)
	}
	free := func() error {
		p.release()
		return s.device.Free(pointer)
	}
	var slabs []*slab
	if err == nil {
		for _, w := range p.pin.Windows {
			slabs = append(slabs, slabsOf(w.Address, allocation.Start+uintptr(w.Offset), w.Length, p.region)...)
		}
		if len(slabs) == 0 {
			err = errors.New(p.pin.Gaps)
		}
	}
	if err != nil {
		_ = free()
		return err
	}
	s.onClose(free)
	s.relay = &pool{limit: len(slabs), perLane: (len(slabs) + 1) / 2, free: slabs}
	return nil
}

// copy makes one copy outside the lanes and waits for it.
func (s *site) copy(direction gpu.Direction, to, from uintptr, length int64) (err error) {
	if s.device == nil {
		return hostCopier{}.Start(direction, []gpu.Copy{{To: to, From: from, Length: length}})
	}
	var stream *gpu.Stream
	s.mutex.Lock()
	if n := len(s.streams); n > 0 {
		stream, s.streams = s.streams[n-1], s.streams[:n-1]
	}
	s.mutex.Unlock()
	if stream == nil {
		if stream, err = s.device.NewStream(); err != nil {
			return err
		}
	}
	err = stream.Copy(direction, to, from, length)
	s.mutex.Lock()
	s.streams = append(s.streams, stream)
	s.mutex.Unlock()
	return err
}
