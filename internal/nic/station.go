package nic

import (
	"errors"
	"fmt"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/completion"
	"github.com/peerlane/peerlane/internal/memory"
	"github.com/peerlane/peerlane/internal/verbs"
)

// ringSlabs bounds what one line holds of one pool.
const ringSlabs = 8

// station is a connection's dealings with one GPU.
type station struct {
	site *memory.Site
	// exposed is set once the peer has been allowed to write to the GPU, and
	// soiled while the NIC's writes to it await a flush.
	exposed, soiled bool

	stream      *gpu.Stream
	first, last *parcel // being copied
	copy        []gpu.Copy
}

// bounce is one line's share of one pool. Each line has its own, so that
// receives that wait for long cannot keep sends from starting.
type bounce struct {
	memory.Share
	kick completion.Signal
	most int // slabs
}

func (b *bounce) Wake() { b.kick.Wake() }

// slabMemory is a slab's registration, which is kept for its next use. It gives a peer no access.
type slabMemory struct {
	*verbs.Memory
	users int
}

func (c *Conn) stationAt(s *memory.Site) *station {
	for _, known := range c.stations {
		if known.site == s {
			return known
		}
	}
	c.stations = append(c.stations, &station{site: s, copy: make([]gpu.Copy, 1)})
	return c.stations[len(c.stations)-1]
}

func (c *Conn) soilExposed() {
	for _, s := range c.stations {
		s.soiled = s.soiled || s.exposed
	}
}

func (c *Conn) flush() (err error) {
	for _, s := range c.stations {
		if s.soiled {
			s.soiled, err = false, errors.Join(err, s.site.Device.FlushPeerWrites())
		}
	}
	return err
}

func (c *Conn) bounceFor(l *line, g *Region) *bounce {
	pool := g.backing.Site.Staging
	if g.Means == MeansRelay {
		pool = g.backing.Site.Relay
	}
	for _, b := range l.bounces {
		if b.Pool == pool {
			return b
		}
	}
	l.bounces = append(l.bounces, &bounce{Share: memory.Share{Pool: pool, Parks: l == &c.lines[lineReceives]}, kick: c.kick, most: ringSlabs})
	return l.bounces[len(l.bounces)-1]
}

// carve finds a parcel room in a registered slab, or reports that it must wait.
func (c *Conn) carve(l *line, p *parcel) bool {
	b := c.bounceFor(l, p.errand.Region)
	if b.Slabs() >= b.most && !b.Fits(p.length) {
		return false
	}
	s, place, err := b.Carve(p.length, b)
	if s != nil {
		if p.memory, err = c.registerSlab(s); err == nil {
			p.bounce, p.slab, p.place = b, s, place
			p.memory.users++
			c.bouncing++
			return true
		}
		// Under a low limit on locked memory, a smaller ring still works.
		if b.Release(s); b.Slabs() > 0 {
			b.most = b.Slabs()
			return false
		}
	}
	if err != nil {
		c.fail(fmt.Errorf("%w: %w", ErrDisconnected, err))
	}
	return false
}

func (c *Conn) registerSlab(s *memory.Slab) (*slabMemory, error) {
	if known := c.slabs[s]; known != nil {
		return known, nil
	}
	mr, err := c.nic.domain.Register(s.Address, memory.SlabSize, 0)
	if err != nil && c.forgetSlabs() == nil {
		mr, err = c.nic.domain.Register(s.Address, memory.SlabSize, 0)
	}
	if err != nil {
		return nil, err
	}
	c.slabs[s] = &slabMemory{Memory: mr}
	return c.slabs[s], nil
}

// forgetSlabs drops the registrations that are not in use.
func (c *Conn) forgetSlabs() (err error) {
	for s, memory := range c.slabs {
		if memory.users == 0 {
			err = errors.Join(err, memory.Close())
			delete(c.slabs, s)
		}
	}
	return err
}

func (c *Conn) returnSlab(p *parcel) {
	if p.slab != nil {
		p.memory.users--
		c.bouncing--
		p.bounce.Release(p.slab)
	}
}

// startCopy begins to copy a parcel between its slab and its region.
func (c *Conn) startCopy(p *parcel) {
	e := p.errand
	g, s := e.Region, e.Region.station
	direction := gpu.DeviceToHost
	one := gpu.Copy{To: p.slab.Pointer + uintptr(p.place), From: g.pointer + uintptr(e.Offset+p.offset), Length: p.length}
	if e.Op.inward() {
		direction, one.To, one.From = gpu.HostToDevice, one.From, one.To
	}
	if g.Means == MeansRelay {
		direction = gpu.DeviceToDevice
	}
	var err error
	if s.stream == nil {
		s.stream, err = s.site.Device.NewStream()
	}
	if s.copy[0] = one; err == nil {
		err = s.stream.Start(direction, s.copy)
	}
	if err != nil {
		c.spoil(p, err)
		return
	}
	if p.copying, p.next = true, nil; s.first == nil {
		s.first = p
	} else {
		s.last.next = p
	}
	s.last = p
	c.copying++
}

// spoil ends the connection after a failed copy: the peer expects the parcel, or believes it delivered.
func (c *Conn) spoil(p *parcel, err error) {
	c.fail(fmt.Errorf("%w: %w", ErrDisconnected, err))
	p.err = c.err
}

// finishCopies notes the copies that are over, or with wait, waits for all.
func (c *Conn) finishCopies(wait bool) (some bool) {
	for _, s := range c.stations {
		for s.first != nil {
			over, err := s.stream.Finish(wait)
			if !over {
				break
			}
			p := s.first
			s.first, p.copying, some = p.next, false, true
			if c.copying--; err != nil {
				c.spoil(p, err)
			}
		}
	}
	return some
}

func (c *Conn) closeStations() error {
	err := c.forgetSlabs()
	for _, s := range c.stations {
		if s.stream != nil {
			err = errors.Join(err, s.stream.Close())
		}
	}
	c.stations = nil
	return err
}
