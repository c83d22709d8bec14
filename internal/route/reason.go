package route

import (
	"errors"
	"fmt"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/gpu"
)

// Code is a kind of reason.
type Code uint8

const (
	CodePolicy Code = iota
	CodeModule
	CodeGPU
	CodeMemory
	CodeStorage
	CodeTopology
	CodeUnproven
	CodeWrites
	CodeBARFull
	CodeNoWindow
	CodeUnregistered
	CodeUnaligned
	CodeHoles
	CodeSoftwareRDMA
	CodeDMABuf
	CodePeermem
	Codes
)

func (c Code) String() string {
	return [Codes]string{
		"policy", "module", "gpu", "memory", "storage", "topology", "unproven", "writes-off",
		"bar-full", "no-window", "unregistered", "unaligned", "holes", "software-rdma", "dma-buf", "peermem",
	}[c]
}

// Reason is one cause of a step down. Reasons are made once and shared.
type Reason struct {
	Code Code
	Text string
	// ProofFailed tells a proof that ran and failed from one that could not be run.
	ProofFailed bool
}

func reasonf(code Code, format string, args ...any) *Reason {
	return &Reason{Code: code, Text: fmt.Sprintf(format, args...)}
}

func failedProof(format string, args ...any) *Reason {
	return &Reason{Code: CodeUnproven, Text: "the proof failed: " + fmt.Sprintf(format, args...), ProofFailed: true}
}

var (
	byPolicy     = &Reason{Code: CodePolicy, Text: "the policy is staged"}
	writesOff    = &Reason{Code: CodeWrites, Text: "peer-to-peer writes need policy p2p or PEERLANE_P2P_WRITES=1"}
	hostMemory   = &Reason{Code: CodeMemory, Text: "the buffer is host memory"}
	managed      = &Reason{Code: CodeMemory, Text: "the buffer is managed memory, which cannot be pinned"}
	unregistered = &Reason{Code: CodeUnregistered, Text: "the buffer is not registered"}
	unaligned    = &Reason{Code: CodeUnaligned, Text: "part of the range is not aligned for direct I/O"}
	holes        = &Reason{Code: CodeHoles, Text: "the file has holes, which the CPU fills with zeros in place of the drive"}
)

func noGPUDirect(device *gpu.Device) *Reason {
	return reasonf(CodeGPU, "GPU %d (%s) does not offer GPUDirect RDMA", device.Ordinal, device.Name)
}

// softwareRDMA is the remark on a transfer through an RDMA device that is no hardware.
func softwareRDMA(device string) *Reason {
	return reasonf(CodeSoftwareRDMA, "%s is a software RDMA device, so the CPU does the copying", device)
}

// pinReason classifies a failure to pin.
func pinReason(what string, err error) *Reason {
	code := CodeNoWindow
	if errors.Is(err, gpu.ErrBARFull) {
		code = CodeBARFull
	}
	return reasonf(code, "%s has no window: %v", what, err)
}

// ErrNoPeerToPeer matches every [Refusal].
var ErrNoPeerToPeer = errors.New("peer-to-peer is not possible")

// Refusal is policy p2p's answer to an obstacle.
type Refusal struct {
	Reason  *Reason
	Instead dmaplan.Route
}

func (r Refusal) Error() string { return ErrNoPeerToPeer.Error() + ": " + r.Reason.Text }
func (r Refusal) Unwrap() error { return ErrNoPeerToPeer }

// Tally records which way a transfer's bytes went, and why.
type Tally struct {
	// Bytes is indexed by route, and counts only what arrived.
	Bytes [dmaplan.Host + 1]int64

	// stepDown explains the staged bytes or, if there are none, gapBytes.
	stepDown *Reason
	gapBytes int64 // relayed for want of a window
	holes    bool
	remark   *Reason // on the best route taken
}

// Reasons yields each step down with the route that it led to and the bytes
// that it moved there. Remarks come last, with no count.
func (t *Tally) Reasons(yield func(reason *Reason, route dmaplan.Route, bytes int64)) {
	if n := t.Bytes[dmaplan.Staged]; n > 0 {
		yield(t.stepDown, dmaplan.Staged, n)
	}
	if t.gapBytes > 0 {
		yield(t.stepDown, dmaplan.Relay, t.gapBytes)
	}
	if n := t.Bytes[dmaplan.Relay] - t.gapBytes; n > 0 {
		yield(unaligned, dmaplan.Relay, n)
	}
	best := dmaplan.Direct
	if t.Bytes[best] == 0 {
		best = dmaplan.Relay
	}
	if t.holes && t.Bytes[best] > 0 {
		yield(holes, best, 0)
	}
	for best = dmaplan.Direct; t.remark != nil && best <= dmaplan.Host; best++ {
		if t.Bytes[best] > 0 {
			yield(t.remark, best, 0)
			break
		}
	}
}

func (t *Tally) count(route dmaplan.Route, cause dmaplan.Cause, bytes int64) {
	t.Bytes[route] += bytes
	if route == dmaplan.Relay && cause == dmaplan.NoWindow {
		t.gapBytes += bytes
	}
}

// after returns the reason with some words before its text.
func (r Reason) after(words string) *Reason {
	r.Text = words + r.Text
	return &r
}
