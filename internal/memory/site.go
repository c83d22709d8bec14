package memory

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/lifetime"
	"github.com/peerlane/peerlane/internal/route"
	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/internal/uring"
)

const (
	stagingLimit = 256 << 20
	stagingShare = 32 << 20
	stagingStep  = 8 << 20
)

// relaySizes are tried in turn, for BARs that are short of room. The last
// still holds a whole block where the BAR's addresses are misaligned.
var relaySizes = []int64{32 << 20, 8 << 20, 4 << 20}

// Site is a place where buffers live, a GPU or the host, with its pools.
type Site struct {
	Device  *gpu.Device // nil for the host
	Node    int         // NUMA node, or -1
	Staging *Pool
	// Relay is there once Prepare has found no obstacle.
	Relay *Pool

	prepared  atomic.Pointer[preparation]
	preparing *semaphore.Weighted

	mutex    sync.Mutex
	cleanups lifetime.Cleanups
	copiers  []Copier // idle
}

// preparation is how an attempt to make the relay pool ended.
type preparation struct{ obstacle *route.Reason }

func newSite(device *gpu.Device) *Site {
	s := &Site{Device: device, Node: -1, preparing: semaphore.NewWeighted(1)}
	s.Staging = &Pool{limit: stagingLimit / SlabSize, perShare: stagingShare / SlabSize, grow: s.growStaging}
	if device != nil {
		s.Node = sys.NUMANode(filepath.Join("/sys/bus/pci/devices", device.Address.String()))
		s.OnClose(device.Close)
	}
	return s
}

// OnClose has a function called when the manager closes, before those given earlier.
func (s *Site) OnClose(cleanup func() error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.cleanups.Add(cleanup)
}

func (s *Site) close() (err error) {
	for _, copier := range s.copiers {
		err = errors.Join(err, copier.Close())
	}
	return errors.Join(err, s.cleanups.Run())
}

// MapHost returns host memory that drives and this site's GPU can both reach.
// It is our own mapping, because O_DIRECT can refuse what CUDA allocates.
func (s *Site) MapHost(size int64) (address uintptr, free func() error, err error) {
	if address, err = sys.MapHost(size); err != nil {
		return 0, nil, fmt.Errorf("allocate %d bytes of host memory: %w", size, err)
	}
	sys.PreferNode(address, size, s.Node)
	if s.Device != nil {
		if err := s.Device.RegisterHost(address, size); err != nil {
			sys.Unmap(address, size)
			return 0, nil, err
		}
	}
	return address, func() (err error) {
		if s.Device != nil {
			err = s.Device.UnregisterHost(address)
		}
		sys.Unmap(address, size)
		return err
	}, nil
}

// mapRegion is MapHost for memory that drives will use.
func (s *Site) mapRegion(size int64) (address uintptr, region *uring.Region, free func() error, err error) {
	address, unmap, err := s.MapHost(size)
	if err != nil {
		return 0, nil, nil, err
	}
	region = uring.NewRegion(address, size)
	return address, region, func() error {
		region.Release()
		return unmap()
	}, nil
}

func (s *Site) growStaging() ([]*Slab, error) {
	address, region, free, err := s.mapRegion(stagingStep)
	if err != nil {
		return nil, err
	}
	s.OnClose(free)
	return slabsOf(address, address, stagingStep, region), nil
}

// Prepare makes the relay pool, or returns what rules out peer-to-peer on this GPU.
func (s *Site) Prepare(ctx context.Context) (*route.Reason, error) { return s.prepare(ctx, false) }

// prepare runs before any buffer is pinned, so that buffers cannot take the BAR
// space that the pool needs. With again, an earlier failure is not final.
func (s *Site) prepare(ctx context.Context, again bool) (*route.Reason, error) {
	known := s.prepared.Load()
	if known != nil && (known.obstacle == nil || !again) {
		return known.obstacle, nil
	}
	if err := s.preparing.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.preparing.Release(1)
	if now := s.prepared.Load(); now != known {
		return now.obstacle, nil
	}
	obstacle := s.makeRelay(ctx)
	if err := ctx.Err(); obstacle != nil && err != nil {
		return nil, err
	}
	s.prepared.Store(&preparation{obstacle})
	return obstacle, nil
}

// NoGPUDirect is the obstacle of a GPU that lets no device reach its memory.
func (s *Site) NoGPUDirect() *route.Reason {
	return route.Reasonf(route.CodeGPU, "GPU %d (%s) does not offer GPUDirect RDMA", s.Device.Ordinal, s.Device.Name)
}

func (s *Site) makeRelay(ctx context.Context) (obstacle *route.Reason) {
	if !s.Device.PeerToPeer {
		return s.NoGPUDirect()
	}
	module, err := gpu.OpenModule()
	if err == nil {
		err = module.Ready()
		module.Close()
	}
	if err != nil {
		return route.Reasonf(route.CodeModule, "%v", err)
	}
	for _, size := range relaySizes {
		if err = s.tryRelay(ctx, size); !errors.Is(err, gpu.ErrBARFull) && !errors.Is(err, gpu.ErrOutOfMemory) {
			break
		}
	}
	if err != nil {
		return noWindow(fmt.Sprintf("the relay pool on GPU %d", s.Device.Ordinal), err)
	}
	return nil
}

func (s *Site) tryRelay(ctx context.Context, size int64) (err error) {
	pointer, err := s.Device.Alloc(ctx, size)
	if err != nil {
		return err
	}
	var p piece
	free := func() error {
		p.releasePin()
		return s.Device.Free(pointer)
	}
	defer func() {
		if err != nil {
			_ = free()
		}
	}()
	if p.Allocation, err = gpu.Query(pointer); err != nil {
		return err
	}
	if err = p.takePin(ctx, s.Device); err != nil {
		return err
	}
	var slabs []*Slab
	for _, w := range p.pin.Windows {
		slabs = append(slabs, slabsOf(w.Address, p.Start+uintptr(w.Offset), w.Length, p.region)...)
	}
	if len(slabs) == 0 {
		return errors.New(p.pin.Gaps)
	}
	s.OnClose(free)
	s.Relay = &Pool{limit: len(slabs), perShare: (len(slabs) + 1) / 2, free: slabs}
	return nil
}

// noWindow classifies a failure to pin.
func noWindow(what string, err error) *route.Reason {
	code := route.CodeNoWindow
	if errors.Is(err, gpu.ErrBARFull) {
		code = route.CodeBARFull
	}
	return route.Reasonf(code, "%s has no window: %v", what, err)
}
