package route

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sort"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/nvme"
)

// layout is what lay at a buffer's addresses when it was last looked up. It
// never changes, and lives until the last transfer that uses it has ended.
type layout struct {
	refs
	site    *site // nil if the memory is gone
	windows []dmaplan.Window
	pieces  []piece
	// waitOn is the GPU whose earlier work may touch the memory, if there is one.
	waitOn *gpu.Device
	// obstacle rules out peer-to-peer; gap explains what has no window.
	obstacle, gap *Reason
	free          func() error // for memory that we allocated
}

// piece is one allocation under a buffer.
type piece struct {
	gpu.Allocation
	pin    *gpu.Pin
	region *nvme.Region
}

// regions shares a pin's fixed buffers between all who share the pin.
var regions = struct {
	sync.Mutex
	byPin map[*gpu.Pin]*sharedRegion
}{byPin: map[*gpu.Pin]*sharedRegion{}}

type sharedRegion struct {
	*nvme.Region
	users int
}

func pinPiece(ctx context.Context, device *gpu.Device, a gpu.Allocation) (piece, error) {
	pin, err := device.Pin(ctx, a)
	if err != nil {
		return piece{Allocation: a}, err
	}
	regions.Lock()
	defer regions.Unlock()
	shared := regions.byPin[pin]
	if shared == nil {
		var first, last dmaplan.Window
		if n := len(pin.Windows); n > 0 {
			first, last = pin.Windows[0], pin.Windows[n-1]
		}
		shared = &sharedRegion{Region: nvme.NewRegion(first.Address, last.Offset+last.Length-first.Offset)}
		regions.byPin[pin] = shared
	}
	shared.users++
	return piece{a, pin, shared.Region}, nil
}

func (p *piece) release() {
	if p.pin == nil {
		return
	}
	regions.Lock()
	shared := regions.byPin[p.pin]
	if shared.users--; shared.users == 0 {
		delete(regions.byPin, p.pin)
		shared.Release()
	}
	regions.Unlock()
	p.pin.Release()
}

func newLayout(s *site) *layout {
	l := &layout{site: s}
	l.count.Store(1)
	return l
}

func (l *layout) release() error {
	if !l.drop() {
		return nil
	}
	for i := range l.pieces {
		l.pieces[i].release()
	}
	if l.free != nil {
		return l.free()
	}
	return nil
}

// piecesFrom returns the pieces that end after an address.
func (l *layout) piecesFrom(address uintptr) []piece {
	if len(l.pieces) == 1 {
		return l.pieces
	}
	return l.pieces[sort.Search(len(l.pieces), func(i int) bool {
		return l.pieces[i].Start+uintptr(l.pieces[i].Size) > address
	}):]
}

// current reports whether the allocations under some addresses are unchanged.
func (l *layout) current(from, to uintptr) bool {
	pieces := l.piecesFrom(from)
	for i := 0; i < len(pieces) && pieces[i].Start < to; i++ {
		if pieces[i].Kind != gpu.Unknown && !pieces[i].Current() {
			return false
		}
	}
	return l.site != nil
}

// owner returns the CUDA context that the memory belongs to, or 0.
func (l *layout) owner() uintptr { return l.pieces[0].Context }

func (r *Router) hostLayout(a gpu.Allocation, address uintptr, size int64, region *nvme.Region) *layout {
	l := newLayout(r.host)
	l.pieces = []piece{{Allocation: a, region: region}}
	l.windows = []dmaplan.Window{{Length: size, Address: address}}
	return l
}

// survey finds out what lies at a range of addresses, and with pin, pins it.
func (r *Router) survey(ctx context.Context, pointer uintptr, size int64, pin bool) (*layout, error) {
	allocations, err := allocationsAt(pointer, size)
	if err != nil {
		return nil, err
	}
	first := allocations[0]
	if first.Kind == gpu.Unknown {
		return r.hostLayout(first, pointer, size, nil), nil
	}
	s, err := r.site(max(first.Ordinal, 0))
	if err != nil {
		return nil, err
	}
	if first.Kind == gpu.PinnedHost {
		l := r.hostLayout(first, pointer, size, nil)
		l.waitOn = s.device
		// Some drivers map their host memory in a way that O_DIRECT refuses.
		// This call refuses the same mappings.
		page := uintptr(os.Getpagesize())
		if unix.Madvise(sys.Bytes(pointer&^(page-1), 1), unix.MADV_POPULATE_READ) != nil {
			l.windows = nil
		}
		return l, nil
	}

	l := newLayout(s)
	l.waitOn, l.gap = s.device, unregistered
	for _, a := range allocations {
		l.pieces = append(l.pieces, piece{Allocation: a})
	}
	if first.Kind == gpu.Managed {
		l.obstacle = managed
	} else if pin && !r.config.OnlyStaged {
		if err := l.pin(ctx, pointer, size); err != nil {
			_ = l.release()
			return nil, err
		}
	}
	return l, nil
}

// allocationsAt returns the allocations that a buffer lies in.
func allocationsAt(pointer uintptr, size int64) (found []gpu.Allocation, err error) {
	for at := pointer; at < pointer+uintptr(size); {
		a, err := gpu.Query(at)
		if err != nil {
			return nil, err
		}
		if len(found) == 0 && (a.Kind == gpu.Unknown || a.Kind == gpu.PinnedHost) {
			return []gpu.Allocation{a}, nil
		}
		if n := len(found); a.Start+uintptr(a.Size) <= at ||
			n > 0 && (!found[n-1].Continues || a.Kind != found[0].Kind || a.Ordinal != found[0].Ordinal) {
			return nil, fmt.Errorf("%w: the GPU allocation at %#x ends after %d of the buffer's %d bytes", ErrInvalid, pointer, at-pointer, size)
		}
		found = append(found, a)
		at = a.Start + uintptr(a.Size)
	}
	return found, nil
}

// pin gives the layout what windows can be had. Only cancellation is an error.
func (l *layout) pin(ctx context.Context, pointer uintptr, size int64) error {
	obstacle, err := l.site.prepare(ctx, true)
	if obstacle != nil || err != nil {
		l.gap = &Reason{Code: CodeNoWindow, Text: "the buffer has no window: peer-to-peer was not possible when it was registered"}
		return err
	}
	var failure error
	for i := range l.pieces {
		p := &l.pieces[i]
		if *p, err = pinPiece(ctx, l.site.device, p.Allocation); err != nil {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			failure = err
			continue
		}
		if failure == nil {
			failure = errors.New(p.pin.Gaps)
		}
		for _, w := range p.pin.Windows {
			start := int64(p.Start-pointer) + w.Offset
			if from, to := max(start, 0), min(start+w.Length, size); from < to {
				l.windows = append(l.windows, dmaplan.Window{Offset: from, Length: to - from, Address: w.Address + uintptr(from-start)})
			}
		}
	}
	l.gap = pinReason("all or part of the buffer", failure)
	return nil
}
