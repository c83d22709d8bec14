//go:build e2e

package module

import (
	"encoding/json"
	"math"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/tests/standin"
)

// wantDiagnosis checks that doctor finds one error, and what it says.
func wantDiagnosis(t *testing.T, code, says string) {
	t.Helper()
	output, err := exec.Command("peerlane", "doctor", "--json").Output()
	var report struct {
		Findings []struct{ Severity, Code, Problem string }
	}
	if err == nil || json.Unmarshal(output, &report) != nil {
		t.Fatalf("doctor: %v\n%s", err, output)
	}
	found := false
	for _, f := range report.Findings {
		if f.Code == code && f.Severity == "error" && strings.Contains(f.Problem, says) {
			found = true
		} else if f.Severity == "error" && f.Code != "unlisted-host-bridge" && f.Code != "iommu-translating" {
			t.Errorf("doctor also finds %+v", f)
		}
	}
	if !found {
		t.Errorf("no error %s with %q in %+v", code, says, report.Findings)
	}
}

// No emulated machine encrypts its memory, so the kernel's answer to the module is changed.
func TestMemoryEncryptionIsRefused(t *testing.T) {
	d := openDevice(t)
	m := allocate(t, block)
	balanced := d.audit()
	var pinRefused, infoRefused bool
	// The compiler may have given INFO and PIN a call each.
	for _, site := range callSites(t, "cc_platform_has") {
		site.failing(t, 1, 0, func() {
			if err := d.tryPin(m.address, block); err != nil {
				wantErrno(t, "PIN", err, unix.EOPNOTSUPP)
				pinRefused = true
			}
			if d.info().Refusal == sys.RefusalMemEncrypt {
				wantDiagnosis(t, "memory-encryption", "Memory encryption is on")
				infoRefused = true
			}
		})
	}
	if !pinRefused || !infoRefused {
		t.Errorf("PIN refuses: %t; INFO says why: %t", pinRefused, infoRefused)
	}
	balanced("the refusal")
}

func TestBusOffsetIsRefused(t *testing.T) {
	d := openDevice(t)
	m := allocate(t, block)
	balanced := d.audit()
	standin.Set(t, standin.BusOffset, 1<<30)
	wantErrno(t, "PIN", d.tryPin(m.address, block), unix.EADDRNOTAVAIL)
	wantErrno(t, "PIN without a window", d.tryPin(m.address, chunk), unix.EADDRNOTAVAIL)
	wantDiagnosis(t, "bar-offset", "the host bridge offsets the GPU's bus addresses")
	balanced("the refusal")
}

// mappableEnd is the first block whose direct map would lie in vmalloc's space,
// or whose struct pages would lie in the CPU entry area.
func mappableEnd(t *testing.T) uint64 {
	const cpuEntryArea = 0xffff_fe00_0000_0000
	m := standin.ReadKernelMap(t)
	return min(m.Vmalloc-m.DirectMap, (cpuEntryArea-m.Vmemmap)/m.PageStruct*page) &^ (block - 1)
}

// Debian's kernels know where their direct map ends. Here they are made to admit any address,
// like those that do not.
func TestBlockBeyondDirectMapIsRefused(t *testing.T) {
	d := openDevice(t)
	m, end := allocate(t, block), mappableEnd(t)
	offset := uint64(m.extents()[0].Offset)
	// A block that is admitted gets no further than its reservation, since nothing is at its address.
	reserve := callSites(t, "arch_io_reserve_memtype_wc")
	if len(reserve) != 1 {
		t.Fatal("the module reserves cache types in ", reserve)
	}
	reserves := func(t *testing.T, f func()) bool { return reserve[0].failing(t, -int(unix.ENOMEM), 0, f) }
	balanced := d.audit()
	for _, c := range []struct {
		name                  string
		address, pluggableEnd uint64
		want                  unix.Errno
	}{
		{"the last block within", end - block, math.MaxUint64, unix.ENOMEM},
		{"the first block beyond", end, math.MaxUint64, unix.ERANGE},
		{"a direct address that wraps around", 1 << 62, math.MaxUint64, unix.ERANGE},
		{"the last block that the kernel admits", 1<<40 - block, 1<<40 - 1, unix.ENOMEM},
		{"one byte more than the kernel admits", 1<<40 - block, 1<<40 - 2, unix.ERANGE},
	} {
		t.Run(c.name, func(t *testing.T) {
			standin.Set(t, standin.BARAddress, c.address-offset)
			standin.Set(t, standin.PluggableEnd, c.pluggableEnd)
			var err error
			reserved := reserves(t, func() { err = d.tryPin(m.address, block) })
			wantErrno(t, "PIN", err, c.want)
			if reserved && c.want == unix.ERANGE {
				t.Errorf("PIN went on to reserve the block at %#x", c.address)
			}
		})
		balanced(c.name)
	}

	standin.Set(t, standin.BARAddress, end)
	standin.Set(t, standin.PluggableEnd, uint64(math.MaxUint64))
	if reserves(t, func() { wantDiagnosis(t, "bar-beyond-direct-map", "direct map") }) {
		t.Error("doctor's trial pin went on to reserve a block")
	}
	balanced("doctor's trial pin")
}
