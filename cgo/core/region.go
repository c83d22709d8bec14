package main

// #include "call.h"
import "C"

import (
	"context"

	"github.com/peerlane/peerlane"
)

type region struct {
	*peerlane.Region
	// conn is nil in the caller's own protection domain.
	conn *conn
}

var meansCodes = codesByName(func(means C.uint) *C.char { return C.pl_means_name(means) })

func regionArguments(c *call) (*peerlane.Buffer, *peerlane.RegionOptions, error) {
	b, err := buffers.find(c.count)
	if err != nil || c.in == 0 {
		return b, nil, err
	}
	from := at[C.struct_peerlane_region_options](c.in)
	if from.access&^(C.PEERLANE_REMOTE_READ|C.PEERLANE_REMOTE_WRITE) != 0 || from.reserved != [len(from.reserved)]C.uint32_t{} {
		return nil, nil, errOptions
	}
	options := &peerlane.RegionOptions{Offset: int64(from.offset), Length: int64(from.length)}
	if from.access&C.PEERLANE_REMOTE_READ != 0 {
		options.Access |= peerlane.RemoteRead
	}
	if from.access&C.PEERLANE_REMOTE_WRITE != 0 {
		options.Access |= peerlane.RemoteWrite
	}
	return b, options, nil
}

func registerRegion(c *call, n *conn) error {
	b, options, err := regionArguments(c)
	if err != nil {
		return err
	}
	r, err := n.Register(context.Background(), b, options)
	if err != nil {
		return err
	}
	c.handle = regions.newHandle()
	return regions.add(c.handle, region{r, n}, n.owner)
}

func registerVerbs(c *call, m *manager) (r region, err error) {
	b, options, err := regionArguments(c)
	if err == nil {
		r.Region, err = m.RegisterVerbs(context.Background(), uintptr(c.position), b, options)
	}
	return r, err
}

func putMeans(to *C.struct_peerlane_region_info, size int64, means peerlane.Means, reasons []peerlane.Reason) {
	// The other means are named for their routes, and the direct route is 0.
	to.size, to.means, to.route = C.uint64_t(size), meansCodes[string(means)], routeCodes[peerlane.Route(means)]
	to.reason_count = putReasons(to.reasons[:], reasons)
}

func putReasons(to []C.struct_peerlane_reason, from []peerlane.Reason) (count C.uint32_t) {
	for i, reason := range from[:min(len(from), len(to))] {
		putReason(&to[i], reason)
		count++
	}
	return count
}

func describeRegion(c *call, r region) error {
	info := at[C.struct_peerlane_region_info](c.out)
	putMeans(info, r.Size(), r.Means(), r.Reasons())
	mr, address, key := r.Verbs()
	*asNumber(&info.mr), info.address, info.local_key = mr, C.uint64_t(address), C.uint32_t(key)
	return nil
}

func probeNIC(c *call, m *manager) error {
	b, err := buffers.find(c.count)
	if err != nil {
		return err
	}
	means, reasons, err := m.ProbeNIC(context.Background(), C.GoString(at[C.char](c.in)), b)
	if err == nil {
		putMeans(at[C.struct_peerlane_region_info](c.out), b.Size(), means, reasons)
	}
	return err
}

func describeRemote(c *call, r region) error {
	remote, err := r.Remote()
	to := at[C.struct_peerlane_remote](c.out)
	to.address, to.length, to.key = C.uint64_t(remote.Address), C.uint64_t(remote.Length), C.uint32_t(remote.Key)
	return err
}
