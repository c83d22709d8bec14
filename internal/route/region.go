package route

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"sync/atomic"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/verbs"
)

// Access is what a peer may do to a region.
type Access uint

const (
	RemoteRead Access = 1 << iota
	RemoteWrite
)

// RegionOptions name a range of a buffer. A Length of 0 means the rest.
type RegionOptions struct {
	Buffer         *Buffer
	Offset, Length int64
	Access         Access

	// ring asks for memory that the NIC reaches directly, at the lowest address
	// that it can have. It waits for no GPU work, which may be a kernel that never ends.
	ring bool
}

// Remote is what a peer needs to reach a region.
type Remote struct {
	Address uint64
	Length  int64
	Key     uint32
}

// Region is a range of a buffer that one NIC can use.
type Region struct {
	Length int64
	Means  Means

	refs
	closed  atomic.Bool
	router  *Router
	conn    *Conn // nil in a caller's own domain
	station *station
	layout  *layout
	offset  int64 // in the buffer
	pointer uintptr
	foreign bool
	ring    bool
	access  verbs.Access
	memory  *verbs.Memory // nil if the bytes bounce
	reasons []*Reason     // against each better means
	remark  *Reason
}

var (
	errRegionClosed = fmt.Errorf("region: %w", fs.ErrClosed)
	errRegionStale  = fmt.Errorf("%w since the region was registered", ErrFreed)
)

// register makes a region that nobody tracks yet.
func (n *nic) register(ctx context.Context, o RegionOptions) (_ *Region, err error) {
	b := o.Buffer
	switch {
	case b == nil || b.router != n.router:
		return nil, fmt.Errorf("%w: a region needs a buffer of the same manager", ErrInvalid)
	case o.Offset < 0 || o.Offset >= b.Size || o.Length < 0 || o.Length > b.Size-o.Offset:
		return nil, fmt.Errorf("%w: %d bytes at offset %d of a buffer of %d", ErrInvalid, o.Length, o.Offset, b.Size)
	case o.Access&^(RemoteRead|RemoteWrite) != 0:
		return nil, fmt.Errorf("%w: access %#x", ErrInvalid, o.Access)
	}
	g := &Region{
		Length: cmp.Or(o.Length, b.Size-o.Offset), Means: MeansHost,
		router: n.router, offset: o.Offset, pointer: b.Pointer + uintptr(o.Offset), foreign: b.foreign, ring: o.ring, remark: n.remark,
	}
	if o.Access&RemoteRead != 0 {
		g.access |= verbs.RemoteRead
	}
	if o.Access&RemoteWrite != 0 {
		g.access |= verbs.RemoteWrite
	}
	if g.layout, err = b.acquire(ctx, o.Offset, o.Offset+g.Length); err != nil {
		return nil, err
	}
	g.count.Store(1)
	if err = n.admit(ctx, g); err == nil && !g.ring {
		err = g.await(0)
	}
	if err != nil {
		_ = g.release()
		return nil, err
	}
	return g, nil
}

// admit settles a region's means, or refuses it.
func (n *nic) admit(ctx context.Context, g *Region) (err error) {
	onlyPeer := n.router.config.OnlyPeer
	if g.layout.site.device == nil {
		if onlyPeer {
			return Refusal{hostMemory, dmaplan.Host}
		}
		g.memory, err = n.domain.RegisterAs(g.pointer, g.Length, g.addressOf(g.pointer), g.access)
		return err
	}
	if err := n.climb(ctx, g); err != nil || g.memory != nil {
		return err
	}
	reason := g.stepDown()
	switch {
	case g.Means == MeansStaged && onlyPeer:
	case g.ring:
		reason = reason.after("a ring needs memory that the NIC reaches directly, but ")
	case n.borrowed:
		reason = reason.after("a program's own verbs need memory that the NIC reaches directly, but ")
	case g.access != 0:
		reason = reason.after("a peer can read or write only memory that the NIC reaches directly, but ")
	default:
		return nil
	}
	return Refusal{reason, g.Means.Route()}
}

// addressOf returns what work requests are to call the first byte, which is registered from pointer.
func (g *Region) addressOf(pointer uintptr) uintptr {
	if g.ring {
		return pointer % uintptr(os.Getpagesize())
	}
	return pointer
}

// stepDown returns the reason that a relayed or staged region's results give.
func (g *Region) stepDown() *Reason {
	if g.memory != nil {
		return nil
	}
	return g.reasons[len(g.reasons)-1]
}

// Register registers part of a buffer with the connection's NIC.
func (c *Conn) Register(ctx context.Context, o RegionOptions) (*Region, error) {
	c.using.RLock()
	defer c.using.RUnlock()
	if err := c.Err(); err != nil {
		return nil, err
	}
	g, err := c.nic.register(ctx, o)
	if err != nil {
		return nil, err
	}
	g.conn = c
	if s := g.layout.site; s.device != nil {
		c.mutex.Lock()
		g.station = c.stationAt(s)
		g.station.exposed = g.station.exposed || o.Access&RemoteWrite != 0
		c.mutex.Unlock()
	}
	return g.tracked()
}

// RegisterVerbs registers part of a buffer in the caller's struct ibv_pd.
func (r *Router) RegisterVerbs(ctx context.Context, pd uintptr, o RegionOptions) (*Region, error) {
	if pd == 0 {
		return nil, fmt.Errorf("%w: a null protection domain", ErrInvalid)
	}
	domain, name, err := verbs.BorrowDomain(pd)
	if err != nil {
		return nil, err
	}
	return r.withNIC(name, domain, func(n *nic) (*Region, error) {
		g, err := n.register(ctx, o)
		if err != nil {
			return nil, err
		}
		return g.tracked()
	})
}

// ProbeNIC registers part of a buffer with a NIC, and returns the region closed.
func (r *Router) ProbeNIC(ctx context.Context, name string, o RegionOptions) (*Region, error) {
	return r.withNIC(name, nil, func(n *nic) (*Region, error) {
		g, err := n.register(ctx, o)
		if err != nil {
			return nil, err
		}
		return g, g.release()
	})
}

func (r *Router) withNIC(name string, borrowed *verbs.Domain, use func(*nic) (*Region, error)) (*Region, error) {
	if err := r.enter(); err != nil {
		return nil, err
	}
	defer r.calls.Done()
	ends, err := r.endpoints(ConnOptions{NIC: name, GPU: -1}, netip.Addr{})
	if err != nil {
		return nil, err
	}
	n, err := openNIC(r, &ends[0], borrowed)
	if err != nil {
		return nil, err
	}
	defer n.close()
	return use(n)
}

func (g *Region) set() map[*Region]bool {
	if g.conn != nil {
		return g.conn.regions
	}
	return g.router.regions
}

func (g *Region) tracked() (*Region, error) {
	if err := track(g.router, g.set(), g); err != nil {
		_ = g.release()
		return nil, err
	}
	return g, nil
}

// Reasons yields why not the better means, and then any remark.
func (g *Region) Reasons(yield func(*Reason, dmaplan.Route)) {
	for _, reason := range g.reasons {
		yield(reason, g.Means.Route())
	}
	if g.remark != nil {
		yield(g.remark, g.Means.Route())
	}
}

// current reports whether the memory is still what was registered.
func (g *Region) current() bool {
	return !g.foreign || g.layout.current(g.pointer, g.pointer+uintptr(g.Length))
}

func (g *Region) await(stream uintptr) error {
	if g.layout.waitOn == nil {
		return nil
	}
	return g.layout.waitOn.Await(g.layout.owner(), stream)
}

// Remote returns what the peer needs.
func (g *Region) Remote() (Remote, error) {
	switch {
	case g.closed.Load():
		return Remote{}, errRegionClosed
	case g.access == 0:
		return Remote{}, fmt.Errorf("%w: the region was registered without access for a peer", ErrInvalid)
	case !g.current():
		return Remote{}, errRegionStale
	}
	return Remote{g.memory.Address, g.Length, g.memory.RemoteKey}, nil
}

// Verbs returns the struct ibv_mr, the first byte's address in it, and its local key.
func (g *Region) Verbs() (mr uintptr, address uint64, key uint32) {
	if g.memory == nil || g.closed.Load() {
		return 0, 0, 0
	}
	return g.memory.Handle(), g.memory.Address, g.memory.LocalKey
}

// Flush makes a NIC's writes visible to kernels.
func (g *Region) Flush() error {
	if g.closed.Load() {
		return errRegionClosed
	}
	if g.Means.Route() != dmaplan.Direct {
		return nil
	}
	return g.layout.site.device.FlushPeerWrites()
}

// Close releases the region once the requests that use it have ended.
func (g *Region) Close() error {
	if g.conn != nil {
		g.conn.using.RLock()
		defer g.conn.using.RUnlock()
	}
	return g.close()
}

func (g *Region) close() error {
	if !untrack(g.router, g.set(), g) {
		return fs.ErrClosed
	}
	g.closed.Store(true)
	return g.release()
}

func (g *Region) release() error {
	if !g.drop() {
		return nil
	}
	if g.memory != nil {
		if err := g.memory.Close(); err != nil {
			return errors.Join(err, errors.New("the memory is kept, because the NIC may still reach it"))
		}
	}
	return g.layout.release()
}
