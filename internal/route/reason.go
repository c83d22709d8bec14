package route

import "fmt"

// Code is a kind of reason. The C header has the same numbers, so new ones go last.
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
	CodeRagged
	CodeUnpinned
	Codes
)

func (c Code) String() string {
	return [Codes]string{
		"policy", "module", "gpu", "memory", "storage", "topology", "unproven", "writes-off",
		"bar-full", "no-window", "unregistered", "unaligned", "holes", "software-rdma", "dma-buf", "peermem", "ragged", "unpinned",
	}[c]
}

// Reason is one cause of a step down. Reasons are made once and shared.
type Reason struct {
	Code Code
	Text string
	// ProofFailed tells a proof that ran and failed from one that could not be run.
	ProofFailed bool
}

// Reasonf makes a reason.
func Reasonf(code Code, format string, args ...any) *Reason {
	return &Reason{Code: code, Text: fmt.Sprintf(format, args...)}
}

// After returns the reason with some words before its text.
func (r Reason) After(words string) *Reason {
	r.Text = words + r.Text
	return &r
}

var (
	byPolicy   = Reasonf(CodePolicy, "the policy is staged")
	writesOff  = Reasonf(CodeWrites, "peer-to-peer writes need policy p2p or PEERLANE_P2P_WRITES=1")
	hostMemory = Reasonf(CodeMemory, "the buffer is host memory")
	unaligned  = Reasonf(CodeUnaligned, "part of the range is not aligned for direct I/O")
	holes      = Reasonf(CodeHoles, "the file has holes, which the CPU fills with zeros in place of the drive")
	ragged     = Reasonf(CodeRagged, "part of the write shares a unit of the page cache with other bytes of the file, so it went through the page cache")
)

// SoftwareRDMA is the remark on a transfer through an RDMA device that is no hardware.
func SoftwareRDMA(device string) *Reason {
	return Reasonf(CodeSoftwareRDMA, "%s is a software RDMA device, so the CPU does the copying", device)
}
