//go:build e2e

package module

import (
	"encoding/json"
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
