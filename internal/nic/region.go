package nic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/lifetime"
	"github.com/peerlane/peerlane/internal/memory"
	"github.com/peerlane/peerlane/internal/route"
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
	Buffer         *memory.Buffer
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

	refs    lifetime.Refs
	closing lifetime.Once
	engine  *Engine
	conn    *Conn // nil in a caller's own domain
	station *station
	backing *memory.Backing
	offset  int64 // in the buffer
	pointer uintptr
	foreign bool
	ring    bool
	access  verbs.Access
	mr      *verbs.Memory   // nil if the bytes bounce
	reasons []*route.Reason // against each better means
	remark  *route.Reason
}

var (
	errRegionClosed = fmt.Errorf("region: %w", fs.ErrClosed)
	errRegionStale  = fmt.Errorf("%w since the region was registered", memory.ErrFreed)
)

// register makes a region that nobody tracks yet.
func (n *nic) register(ctx context.Context, o RegionOptions) (_ *Region, err error) {
	b := o.Buffer
	switch {
	case b == nil || b.Manager != n.engine.Memory:
		return nil, fmt.Errorf("%w: a region needs a buffer of the same manager", fs.ErrInvalid)
	case o.Offset < 0 || o.Offset >= b.Size || o.Length < 0 || o.Length > b.Size-o.Offset:
		return nil, fmt.Errorf("%w: %d bytes at offset %d of a buffer of %d", fs.ErrInvalid, o.Length, o.Offset, b.Size)
	case o.Access&^(RemoteRead|RemoteWrite) != 0:
		return nil, fmt.Errorf("%w: access %#x", fs.ErrInvalid, o.Access)
	}
	g := &Region{
		Length: cmp.Or(o.Length, b.Size-o.Offset), Means: MeansHost,
		engine: n.engine, offset: o.Offset, pointer: b.Pointer + uintptr(o.Offset), foreign: b.Foreign, ring: o.ring, remark: n.remark,
	}
	if o.Access&RemoteRead != 0 {
		g.access |= verbs.RemoteRead
	}
	if o.Access&RemoteWrite != 0 {
		g.access |= verbs.RemoteWrite
	}
	if g.backing, err = b.Acquire(ctx, o.Offset, o.Offset+g.Length); err != nil {
		return nil, err
	}
	if err = n.admit(ctx, g); err == nil && !g.ring {
		err = new(memory.Waits).Await(g.backing, 0)
	}
	if err != nil {
		_ = g.release()
		return nil, err
	}
	return g, nil
}

// admit settles a region's means, or refuses it.
func (n *nic) admit(ctx context.Context, g *Region) (err error) {
	onlyPeer := n.engine.Policy.OnlyPeer
	if g.backing.Site.Device == nil {
		if _, _, err := n.engine.Policy.Choose(&route.Facts{HostMemory: true}); err != nil {
			return err
		}
		g.mr, err = n.domain.RegisterAs(g.pointer, g.Length, g.addressOf(g.pointer), g.access)
		return err
	}
	if err := n.climb(ctx, g); err != nil || g.mr != nil {
		return err
	}
	reason := g.stepDown()
	switch {
	case g.Means == MeansStaged && onlyPeer:
	case g.ring:
		reason = reason.After("a ring needs memory that the NIC reaches directly, but ")
	case n.borrowed:
		reason = reason.After("a program's own verbs need memory that the NIC reaches directly, but ")
	case g.access != 0:
		reason = reason.After("a peer can read or write only memory that the NIC reaches directly, but ")
	default:
		return nil
	}
	return route.Refusal{Reason: reason, Instead: g.Means.Route()}
}

// addressOf returns what work requests are to call the first byte, which is registered from pointer.
func (g *Region) addressOf(pointer uintptr) uintptr {
	if g.ring {
		return pointer % uintptr(os.Getpagesize())
	}
	return pointer
}

// stepDown returns the reason that a relayed or staged region's results give.
func (g *Region) stepDown() *route.Reason {
	if g.mr != nil {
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
	if s := g.backing.Site; s.Device != nil {
		c.mutex.Lock()
		g.station = c.stationAt(s)
		g.station.exposed = g.station.exposed || o.Access&RemoteWrite != 0
		c.mutex.Unlock()
	}
	return g.tracked()
}

// RegisterVerbs registers part of a buffer in the caller's struct ibv_pd.
func (r *Engine) RegisterVerbs(ctx context.Context, pd uintptr, o RegionOptions) (*Region, error) {
	if pd == 0 {
		return nil, fmt.Errorf("%w: a null protection domain", fs.ErrInvalid)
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
func (r *Engine) ProbeNIC(ctx context.Context, name string, o RegionOptions) (*Region, error) {
	return r.withNIC(name, nil, func(n *nic) (*Region, error) {
		g, err := n.register(ctx, o)
		if err != nil {
			return nil, err
		}
		return g, g.release()
	})
}

func (r *Engine) withNIC(name string, borrowed *verbs.Domain, use func(*nic) (*Region, error)) (*Region, error) {
	if err := r.Scope.Enter(); err != nil {
		return nil, err
	}
	defer r.Scope.Leave()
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

func (g *Region) set() lifetime.Set[*Region] {
	if g.conn != nil {
		return g.conn.regions
	}
	return g.engine.regions
}

func (g *Region) tracked() (*Region, error) {
	if err := g.set().Add(g); err != nil {
		_ = g.release()
		return nil, err
	}
	return g, nil
}

// Reasons yields why not the better means, and then any remark.
func (g *Region) Reasons(yield func(*route.Reason, dmaplan.Route)) {
	for _, reason := range g.reasons {
		yield(reason, g.Means.Route())
	}
	if g.remark != nil {
		yield(g.remark, g.Means.Route())
	}
}

// current reports whether the memory is still what was registered.
func (g *Region) current() bool {
	return !g.foreign || g.backing.Current(g.pointer, g.pointer+uintptr(g.Length))
}

// Remote returns what the peer needs.
func (g *Region) Remote() (Remote, error) {
	switch {
	case g.closing.Begun():
		return Remote{}, errRegionClosed
	case g.access == 0:
		return Remote{}, fmt.Errorf("%w: the region was registered without access for a peer", fs.ErrInvalid)
	case !g.current():
		return Remote{}, errRegionStale
	}
	return Remote{g.mr.Address, g.Length, g.mr.RemoteKey}, nil
}

// Verbs returns the struct ibv_mr, the first byte's address in it, and its local key.
func (g *Region) Verbs() (mr uintptr, address uint64, key uint32) {
	if g.mr == nil || g.closing.Begun() {
		return 0, 0, 0
	}
	return g.mr.Handle(), g.mr.Address, g.mr.LocalKey
}

// Flush makes a NIC's writes visible to kernels.
func (g *Region) Flush() error {
	if g.closing.Begun() {
		return errRegionClosed
	}
	if g.Means.Route() != dmaplan.Direct {
		return nil
	}
	return g.backing.Site.Device.FlushPeerWrites()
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
	return g.closing.Close(func() error {
		defer g.set().Remove(g)
		return g.release()
	})
}

func (g *Region) release() error {
	if !g.refs.Drop() {
		return nil
	}
	if g.mr != nil {
		if err := g.mr.Close(); err != nil {
			return errors.Join(err, errors.New("the memory is kept, because the NIC may still reach it"))
		}
	}
	return g.backing.Release()
}
