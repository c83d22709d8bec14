package gpu

// #include "driver.h"
import "C"

import (
	"cmp"
	"sync/atomic"
)

// Device is a GPU, with the context in which peerlane works there.
type Device struct {
	Properties
	context C.uintptr_t
	// anchor is a little host memory in a borrowed context, and goes when that is destroyed.
	anchor *Allocation
	lost   atomic.Bool
}

// Open retains a GPU's primary context, which the CUDA runtime also uses.
func Open(ordinal int) (*Device, error) { return OpenBeside(ordinal, 0) }

// OpenBeside is Open, unless that would create the primary context for a program
// that works in another, owner. A context takes hundreds of megabytes of the GPU's
// memory, so the device then borrows that one.
func OpenBeside(ordinal int, owner uintptr) (*Device, error) {
	properties, err := Describe(ordinal)
	if err != nil {
		return nil, err
	}
	if owner == 0 || C.pl_primary_is_active(properties.handle) {
		answer := C.pl_retain(properties.handle)
		if err := check("open GPU", answer.result); err != nil {
			return nil, err
		}
		return &Device{Properties: properties, context: C.uintptr_t(answer.value)}, nil
	}
	answer := C.pl_host_alloc(C.uintptr_t(owner), 1)
	if err := check("open GPU", answer.result); err != nil {
		return nil, err
	}
	anchor, err := Query(uintptr(answer.value))
	if err != nil {
		C.pl_host_free(C.uintptr_t(owner), C.uintptr_t(answer.value))
		return nil, err
	}
	return &Device{Properties: properties, context: C.uintptr_t(owner), anchor: &anchor}, nil
}

// Borrowed returns the device's context if that is the program's own, or 0.
func (d *Device) Borrowed() uintptr {
	if d.anchor == nil {
		return 0
	}
	return uintptr(d.context)
}

// Lost reports whether the program has destroyed a borrowed context, and with it
// all that the device had made. The methods that wait, free and close then do nothing.
func (d *Device) Lost() bool {
	if d.anchor != nil && !d.anchor.Current() {
		d.lost.Store(true)
	}
	return d.lost.Load()
}

// Close releases the context.
func (d *Device) Close() error {
	switch {
	case d.anchor == nil:
		return check("close GPU", C.pl_release(d.handle))
	case d.Lost():
		return nil
	}
	return check("close GPU", C.pl_host_free(d.context, C.uintptr_t(d.anchor.Start)))
}

// User returns the context that owns the memory or, if none does, the calling
// thread's on its GPU. It returns 0 if there is neither.
func (a *Allocation) User() uintptr {
	if a.Context != 0 {
		return a.Context
	}
	return uintptr(C.pl_current_on(C.int(a.Ordinal)))
}

// contextOr returns a CUcontext or, for 0, the device's.
func (d *Device) contextOr(owner uintptr) C.uintptr_t { return cmp.Or(C.uintptr_t(owner), d.context) }
