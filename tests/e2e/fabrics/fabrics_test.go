//go:build e2e

// Package fabrics tests drives that the other machine exports by NVMe over Fabrics.
package fabrics

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/doctor"
	"github.com/peerlane/peerlane/p2p"
	"github.com/peerlane/peerlane/p2p/report"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rig/wire"
	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/standin"
)

func must[T any](value T, err error) T { return promises.Must(value, err) }

const tryUnlisted = "PEERLANE_TRY_UNLISTED"

// A sample is a file that the second guest wrote to its own drive.
type sample struct {
	name, sha256 string
	size         int64
}

func newSample(t *testing.T, size int64) sample {
	s := sample{name: fmt.Sprint("/fabrics", size), size: size}
	path := wire.MountExt4 + s.name
	s.sha256, _, _ = strings.Cut(rigtest.RunOther(t, "sh", "-ec", fmt.Sprintf("head -c %d /dev/urandom | tee %s | sha256sum", size, path)), " ")
	t.Cleanup(func() { rigtest.RunOther(t, "rm", path) })
	return s
}

// read loads the sample and, if that succeeds, compares the GPU's memory from outside.
func (s sample) read(t *testing.T, dir string, policy peerlane.Policy) (peerlane.Result, error) {
	t.Helper()
	m := promises.NewManager(t, policy)
	q := peerlane.Request{File: must(m.Open(dir + s.name)), Buffer: must(m.Alloc(t.Context(), 0, s.size)), Length: s.size}
	standin.Fill(t, q.Buffer.Pointer(), 0xEE, s.size)
	result, err := m.Read(t.Context(), q)
	if err == nil && fmt.Sprintf("%x", rigtest.HashGPU(t, promises.Extents(t, q.Buffer.Pointer(), s.size))) != s.sha256 {
		t.Error("the GPU holds other bytes than the file")
	}
	return result, err
}

// expect checks that all bytes took one route, for one reason.
func (s sample) expect(t *testing.T, dir string, policy peerlane.Policy, route peerlane.Route, code, text string) {
	t.Helper()
	result, err := s.read(t, dir, policy)
	reasons := result.Reasons()
	if err != nil || result.Bytes != s.size || len(reasons) != 1 || reasons[0].Code != code || !strings.Contains(reasons[0].Text, text) {
		t.Errorf("want the reason %s, with %q: %+v, %+v, %v", code, text, result.Routes, reasons, err)
	}
	for taken := range result.Routes.All {
		if taken != route {
			t.Errorf("want the route %s: %+v", route, result.Routes)
		}
	}
}

func (s sample) expectRefusal(t *testing.T, dir string) {
	t.Helper()
	if _, err := s.read(t, dir, peerlane.PolicyP2P); !errors.Is(err, peerlane.ErrNoPeerToPeer) {
		t.Errorf("under policy p2p: %v", err)
	}
}

// expectForecasts checks what doctor and BestGPUs say of a file.
func expectForecasts(t *testing.T, path, route, finding string, verdict p2p.Verdict) {
	t.Helper()
	exam := must(doctor.Live(t.Context(), must(report.Live(report.Options{})), []string{path}))
	if exam.Paths[0].Forecasts[0].Route != route || !slices.ContainsFunc(exam.Findings, func(f doctor.Finding) bool { return f.Code == finding }) {
		t.Errorf("want %s and the finding %s: %+v, %+v", route, finding, exam.Paths, exam.Findings)
	}
	if best := must(promises.NewManager(t, peerlane.PolicyAuto).BestGPUs(path)); best[0].Verdict != verdict {
		t.Errorf("want the verdict %s: %+v", verdict, best)
	}
}

func TestPairRemoteDrive(t *testing.T) {
	rigtest.Need(t, "pair")
	t.Setenv(tryUnlisted, "1")
	// An earlier test may have taken the link down, which rdma_cm on Soft-RoCE does not survive.
	rigtest.Run(t, "rdma", "link", "delete", rigtest.RDMADevice)
	rigtest.Run(t, "rdma", "link", "add", rigtest.RDMADevice, "type", "rxe", "netdev", rigtest.Link)
	large, small := newSample(t, 64<<20), newSample(t, 1<<20)

	t.Run("rdma", func(t *testing.T) {
		dir := attach(t, "rdma")
		t.Run("p2p", func(t *testing.T) {
			large.expect(t, dir, peerlane.PolicyP2P, peerlane.Direct, "software-rdma", rigtest.RDMADevice)
			expectForecasts(t, dir+small.name, "direct", "path-software-rdma", p2p.Unknown)
		})
		t.Run("staged", func(t *testing.T) {
			large.expect(t, dir, peerlane.PolicyStaged, peerlane.Staged, "policy", "")
		})
		t.Run("unlisted", func(t *testing.T) {
			t.Setenv(tryUnlisted, "")
			small.expect(t, dir, peerlane.PolicyAuto, peerlane.Staged, "topology", tryUnlisted)
			small.expectRefusal(t, dir)
			expectForecasts(t, dir+small.name, "staged", "path-software-rdma", p2p.Unknown)
		})
		t.Run("unproven", func(t *testing.T) {
			standin.Set(t, standin.WrongAddresses, true)
			small.expect(t, dir, peerlane.PolicyAuto, peerlane.Staged, "unproven", "the proof failed")
		})
		t.Run("writes", func(t *testing.T) { checkWrites(t, dir) })
		t.Run("user", func(t *testing.T) { checkCommand(t, dir, small) })
	})
	t.Run("tcp", func(t *testing.T) {
		dir := attach(t, "tcp")
		small.expect(t, dir, peerlane.PolicyAuto, peerlane.Staged, "storage", "tcp")
		small.expectRefusal(t, dir)
		expectForecasts(t, dir+small.name, "staged", "nvme-transport", p2p.Unsupported)
	})
}

// The first write fits in its command's message. The target fetches the second.
// Only a created file takes such small ones directly.
func checkWrites(t *testing.T, dir string) {
	m := promises.NewManager(t, peerlane.PolicyP2P)
	for _, size := range []int64{4096, 1 << 20} {
		data := promises.Random(3, size)
		q := peerlane.Request{File: must(m.Create(dir+"/written", 0o600)), Buffer: must(m.Alloc(t.Context(), 0, size)), Length: size}
		defer os.Remove(q.File.Name())
		must(q.Buffer.WriteAt(data, 0))
		if result := must(m.Write(t.Context(), q)); result.Routes.Direct != size {
			t.Errorf("writing %d bytes: %+v", size, result.Routes)
		}
		if err := q.File.Publish(); err != nil {
			t.Fatal(err)
		}
		promises.Same(t, "the file", must(os.ReadFile(q.File.Name())), data)
	}
}

// checkCommand loads without privilege, and with no network of its own in which to look up a route.
func checkCommand(t *testing.T, dir string, s sample) {
	out := rigtest.Run(t, "unshare", "--net", "setpriv", "--reuid", "tester", "--regid", "tester", "--init-groups",
		"peerlane", "load", "--route", "p2p", "--json", "--sha256", dir+s.name)
	var load struct {
		Routes  peerlane.Routes
		Reasons []string
		SHA256  string
	}
	if err := json.Unmarshal([]byte(out), &load); err != nil || load.Routes.Direct != s.size || load.SHA256 != s.sha256 ||
		!strings.Contains(fmt.Sprint(load.Reasons), "the CPU does the copying") {
		t.Errorf("%s%v", out, err)
	}
}
