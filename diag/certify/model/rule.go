package model

import (
	"cmp"
	"fmt"
	"os"
	"slices"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/nvme"
)

// folio is the largest unit of the page cache on x86-64, which the steps are drawn around.
const folio = 2 << 20

// Rule restates, apart from the engine, which bytes of a peer-to-peer transfer go which way.
type Rule struct {
	// Grain is the unit in which a write bypasses the page cache. It is 1 for a read.
	Grain int64
	// Unit is an alignment that is enough for bytes to move in place.
	Unit int64

	// ending is the grain in which the file ends inside a unit, which is ragged whatever is written.
	ending span
}

// RuleFor returns the rule for a file of some size on a volume. A draft is a file
// from Create or CreateTemp that has not been published.
func RuleFor(v *nvme.Volume, size int64, write, draft bool) Rule {
	page := int64(os.Getpagesize())
	r := Rule{Grain: 1, Unit: max(page, v.OffsetAlign, v.MemoryAlign)}
	if write {
		// The largest folio is what one page of page-table entries maps.
		if r.Grain, r.Unit = page*page/8, max(r.Unit, v.BlockSize); draft {
			r.Grain = r.Unit
		} else if size%r.Unit != 0 {
			r.ending = span{down(size, r.Grain), up(size, r.Grain)}
		}
	}
	return r
}

// Share is what a rule says of some bytes.
type Share struct {
	// Ragged bytes must be staged. InPlace ones must go direct if they have a window.
	Ragged, InPlace int64

	_ struct{}
}

// Add adds other's counts to s's.
func (s *Share) Add(other Share) {
	s.Ragged, s.InPlace = s.Ragged+other.Ragged, s.InPlace+other.InPlace
}

// Shares takes the requests of one call on one file, and how many bytes each
// moved. With merge, neighbours that share a buffer count as one run.
func (r Rule) Shares(requests []peerlane.Request, moved []int64, merge bool) []Share {
	var order []int
	for i, q := range requests {
		if q.Length > 0 {
			order = append(order, i)
		}
	}
	slices.SortFunc(order, func(i, j int) int { return cmp.Compare(requests[i].FileOffset, requests[j].FileOffset) })
	shares := make([]Share, len(requests))
	for len(order) > 0 {
		first, n := requests[order[0]], 1
		run := span{first.FileOffset, first.FileOffset + first.Length}
		for ; merge && n < len(order) && requests[order[n]].FileOffset == run.to && requests[order[n]].Buffer == first.Buffer; n++ {
			run.to += requests[order[n]].Length
		}
		for _, i := range order[:n] {
			q := requests[i]
			peer := span{q.FileOffset, q.FileOffset + moved[i]}.within(span{up(run.from, r.Grain), down(run.to, r.Grain)})
			shares[i].Ragged = moved[i] - peer.length() + peer.within(r.ending).length()
			if (int64(q.Buffer.Pointer())+q.BufferOffset-q.FileOffset)%r.Unit == 0 {
				units := span{up(peer.from, r.Unit), down(peer.to, r.Unit)}
				shares[i].InPlace = units.length() - units.within(r.ending).length()
			}
		}
		order = order[n:]
	}
	return shares
}

// Judge accepts bytes that took a route, and the steps down that the share
// allows, each with its reason. On the direct route, what is not aligned or has
// no window is relayed.
func (s Share) Judge(route peerlane.Route, moved peerlane.Summary) error {
	r := moved.Routes
	var relayed, staged, ragged, windowless int64
	for _, reason := range moved.Reasons {
		switch {
		case reason.Bytes == 0: // a remark
		case reason.Route == peerlane.Staged && reason.Code == "ragged":
			ragged += reason.Bytes
		case reason.Route == peerlane.Staged && route == peerlane.Staged:
			staged += reason.Bytes
		case reason.Route == peerlane.Relay && (reason.Code == "bar-full" || reason.Code == "no-window"):
			relayed, windowless = relayed+reason.Bytes, windowless+reason.Bytes
		case reason.Route == peerlane.Relay && (route == peerlane.Relay || reason.Code == "unaligned"):
			relayed += reason.Bytes
		default:
			return fmt.Errorf("%d bytes went %s: %s", reason.Bytes, reason.Route, reason.Text)
		}
	}
	want := peerlane.Routes{Staged: s.Ragged, Relay: moved.Bytes - s.Ragged}
	switch route {
	case peerlane.Direct:
		want.Direct, want.Relay = r.Direct, want.Relay-r.Direct
	case peerlane.Staged:
		want, s = peerlane.Routes{Staged: moved.Bytes}, Share{}
	case peerlane.Host:
		want, s = peerlane.Routes{Host: moved.Bytes}, Share{}
	}
	went := fmt.Sprintf("of %d bytes, %d went direct, %d relay, %d staged and %d host", moved.Bytes, r.Direct, r.Relay, r.Staged, r.Host)
	switch {
	case ragged != s.Ragged:
		return fmt.Errorf("%s; %d were called ragged, and %d are", went, ragged, s.Ragged)
	case r != want:
		return fmt.Errorf("%s, on the %s route", went, route)
	case relayed != r.Relay || staged+ragged != r.Staged:
		return fmt.Errorf("%s, with reasons for %d relayed and %d staged", went, relayed, staged+ragged)
	case route == peerlane.Direct && r.Direct+windowless < s.InPlace:
		return fmt.Errorf("%s, though %d are aligned", went, s.InPlace)
	}
	return nil
}
