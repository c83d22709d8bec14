// Package memory owns what transfers read and write: buffers, the arenas and
// pins under them, and the relay and staging pools through which bytes bounce.
// It also waits for earlier GPU work, and makes the copies.
//
// Locks, outermost first: Buffer.changing or store.growing, Manager.opening or
// Site.preparing, Pool.mutex, then Site.mutex, regions or arenas. No CUDA call is
// made under arenas. A pool calls its wakers with its mutex held, so they must
// take no lock.
package memory

import (
	"context"
	"errors"
	"sync"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/lifetime"
	"github.com/peerlane/peerlane/internal/route"
)

// Manager makes buffers, and owns the sites where they live.
type Manager struct {
	// Host is the site of host memory.
	Host *Site

	scope     *lifetime.Scope
	policy    route.Policy
	poolLimit int64 // 0 for each pool's default
	buffers   lifetime.Set[*Buffer]
	opening   sync.Mutex // held while a GPU is opened, which is slow
	sites     sync.Map   // ordinal → *Site
	stores    sync.Map   // *Site → *store
}

// NewManager touches no GPU until memory on one is used.
func NewManager(scope *lifetime.Scope, policy route.Policy, poolLimit int64) *Manager {
	m := &Manager{scope: scope, policy: policy, poolLimit: poolLimit, buffers: lifetime.NewSet[*Buffer](scope)}
	m.Host = m.newSite(nil)
	return m
}

// Site returns a GPU's site. Call it inside the scope.
func (m *Manager) Site(ordinal int) (*Site, error) {
	if s, ok := m.sites.Load(ordinal); ok {
		return s.(*Site), nil
	}
	m.opening.Lock()
	defer m.opening.Unlock()
	if s, ok := m.sites.Load(ordinal); ok {
		return s.(*Site), nil
	}
	device, err := gpu.Open(ordinal)
	if err != nil {
		return nil, err
	}
	s := m.newSite(device)
	m.sites.Store(ordinal, s)
	return s, nil
}

// Close releases everything, once no transfer or call is left. It waits a
// bounded time for the pins to drain.
func (m *Manager) Close() error {
	err := errors.Join(m.buffers.Close(), m.Host.close())
	pinned := false
	for _, s := range m.sites.Range {
		pinned = pinned || s.(*Site).Relay != nil
		err = errors.Join(err, s.(*Site).close())
	}
	if pinned {
		gpu.AwaitDrain(context.Background())
	}
	return err
}
