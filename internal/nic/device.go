package nic

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"

	"github.com/peerlane/peerlane/internal/lifetime"
	"github.com/peerlane/peerlane/internal/route"
	"github.com/peerlane/peerlane/internal/verbs"
)

// limitedRetries is the most with which every NIC gives up in the end.
const limitedRetries = verbs.MaxRetries - 1

// Device is an open NIC, with the domain that regions are registered in.
type Device struct {
	Endpoint
	Verbs  *verbs.Device
	Domain *verbs.Domain

	engine   *Engine
	borrowed bool          // the domain is the caller's
	remark   *route.Reason // for every result
}

// Open opens an endpoint's NIC, with a domain of its own.
func (e *Engine) Open(at Endpoint) (*Device, error) { return e.open(at, nil) }

func (e *Engine) open(at Endpoint, borrowed *verbs.Domain) (_ *Device, err error) {
	d := &Device{Endpoint: at, engine: e, Domain: borrowed, borrowed: borrowed != nil}
	if d.Verbs, err = verbs.Open(at.NIC); err != nil {
		return nil, err
	}
	if !d.borrowed {
		if d.Domain, err = d.Verbs.NewDomain(); err != nil {
			_ = d.Verbs.Close()
			return nil, err
		}
	}
	if at.Software {
		d.remark = route.SoftwareRDMA(at.NIC)
	}
	return d, nil
}

// Explain words a failure of the NIC's work. A port that is down says more than a request's status does.
func (d *Device) Explain(what string, err error) error {
	// Requests fail while the link is still being taken down. On Ethernet the
	// first query waits for that to finish, but answers with the state before.
	for range 2 {
		if ports, err := d.Verbs.Ports(); err == nil && !ports[d.Port-1].Active {
			return fmt.Errorf("%w: port %d of %s has gone down", ErrDisconnected, d.Port, d.NIC)
		}
	}
	return fmt.Errorf("%w: %s failed on %s: %w", ErrDisconnected, what, d.NIC, err)
}

// LinkTo returns how a queue pair reaches an address.
func (d *Device) LinkTo(gid netip.Addr, lid uint16) verbs.Link {
	return verbs.Link{
		Port: d.Port, GIDIndex: d.GIDIndex, MTU: d.MTU, Global: d.Global, GID: gid, LID: lid,
		ReadsOut: d.Verbs.ReadsOut, ReadsIn: d.Verbs.ReadsIn, Retries: verbs.MaxRetries,
	}
}

// Loopback makes a queue pair that is connected to itself, from a sequence number that no peer can guess.
func (d *Device) Loopback(cq *verbs.CompletionQueue, depth, retries int, cleanups *lifetime.Cleanups) (*verbs.QueuePair, error) {
	pair, err := d.Domain.NewQueuePair(cq, depth)
	if err != nil {
		return nil, err
	}
	cleanups.Add(pair.Close)
	link, first := d.LinkTo(d.GID, d.LID), rand.Uint32N(verbs.NumberLimit)
	link.OwnPSN, link.PeerPSN, link.ReadsOut, link.Retries = first, first, min(link.ReadsOut, link.ReadsIn), retries
	return pair, pair.Connect(link, pair.Number)
}

// Close closes a device on which nothing is left.
func (d *Device) Close() (err error) {
	if !d.borrowed {
		err = d.Domain.Close()
	}
	return errors.Join(err, d.Verbs.Close())
}
