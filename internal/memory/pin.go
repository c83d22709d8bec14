package memory

import (
	"context"
	"sync"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/uring"
)

// piece is one allocation under a buffer or a pool.
type piece struct {
	gpu.Allocation
	pin    *gpu.Pin
	region *uring.Region
}

// regions shares a pin's fixed buffers between all who share the pin.
var regions = struct {
	sync.Mutex
	byPin map[*gpu.Pin]*sharedRegion
}{byPin: map[*gpu.Pin]*sharedRegion{}}

type sharedRegion struct {
	*uring.Region
	users int
}

func (p *piece) takePin(ctx context.Context, device *gpu.Device) (err error) {
	if p.pin, err = device.Pin(ctx, p.Allocation); err != nil {
		return err
	}
	regions.Lock()
	defer regions.Unlock()
	shared := regions.byPin[p.pin]
	if shared == nil {
		var first, last dmaplan.Window
		if n := len(p.pin.Windows); n > 0 {
			first, last = p.pin.Windows[0], p.pin.Windows[n-1]
		}
		shared = &sharedRegion{Region: uring.NewRegion(first.Address, last.Offset+last.Length-first.Offset)}
		regions.byPin[p.pin] = shared
	}
	shared.users++
	p.region = shared.Region
	return nil
}

func (p *piece) releasePin() {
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
