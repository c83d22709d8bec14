package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/peerlane/peerlane/tests/rigtest"
)

const subjectVariable = "GPUCHECK_SUBJECT"

// TestMain can also play tests whose real output the others read.
func TestMain(m *testing.M) {
	subjects := map[string]func(*testing.T){
		"Passes":  func(t *testing.T) { t.Log("--- FAIL: only text") },
		"Fails":   func(t *testing.T) { t.Error("wrong") },
		"Dies":    func(*testing.T) { os.Exit(9) },
		"Rig":     func(t *testing.T) { rigtest.Need(t) },
		"Machine": func(t *testing.T) { rigtest.Need(t, "numa") },
		"Nested":  func(t *testing.T) { t.Run("inner", func(t *testing.T) { t.Log("first"); t.Skip("no NIC") }) },
	}
	names, ok := os.LookupEnv(subjectVariable)
	if !ok {
		os.Exit(m.Run())
	} else if names == "main" {
		main()
	}
	var tests []testing.InternalTest
	for _, name := range strings.Fields(names) {
		tests = append(tests, testing.InternalTest{Name: name, F: subjects[name]})
	}
	testing.Main(func(string, string) (bool, error) { return true, nil }, tests, nil, nil)
}

func subject(t *testing.T, names string, environment ...string) (string, error) {
	cmd := exec.Command("/proc/self/exe", "-test.v")
	cmd.Dir, cmd.Env = t.TempDir(), append(environment, subjectVariable+"="+names)
	output, err := cmd.CombinedOutput()
	return string(output), err
}

func TestOnlyWhatRanPasses(t *testing.T) {
	for _, c := range []struct {
		subjects string
		status   int
		want     string
	}{
		{"Passes Rig Machine", 0, "2 tests run only in the virtual rig; the logs name them.\nPASSED: 1 passed, 0 failed, 0 not run"},
		{"Passes Nested", 3, "NOT-RUN: \"no NIC\"\n    p: Nested/inner\nINCOMPLETE: 1 passed, 0 failed, 1 not run"},
		{"Passes Fails", 1, "p: Fails\nFAILED: 1 passed, 1 failed"},
		{"Passes Dies", 1, "exit status 9"},
		{"Rig", 1, "FAILED: 0 passed"},
		{"", 1, "no test ran"},
	} {
		var l ledger
		output, err := subject(t, c.subjects)
		l.addTests("p", output, err)
		if summary, status := l.summary(); status != c.status || !strings.Contains(summary, c.want) {
			t.Errorf("%q: status %d:\n%s\nfrom:\n%s", c.subjects, status, summary, output)
		}
	}
}

func TestNoGPUFails(t *testing.T) {
	if output, err := subject(t, "main", "CUDA_VISIBLE_DEVICES="); err == nil || !strings.Contains(output, `FAILED: "this check needs a GPU`) {
		t.Errorf("%v: %s", err, output)
	}
}

func TestPyTorchMustHaveUsedOurLibrary(t *testing.T) {
	const asked = "PyTorch 2.7 asked for 100 bytes each way; 10 of those written are ragged\n"
	reads := func(counts string) string {
		return "peerlane-cufile: pid 7: reads: " + counts + " host=0 bytes in 6 transfers\n"
	}
	writing := func(counts string) string { return strings.Replace(reads(counts), "reads", "writes", 1) }
	writes, stagedWrites := writing("direct=50 relay=40 staged=10"), writing("direct=0 relay=0 staged=100")
	for _, c := range []struct {
		output           string
		peer, direct, ok bool
	}{
		{asked + reads("direct=60 relay=40 staged=0") + writes, true, true, true},
		{asked + reads("direct=0 relay=100 staged=0") + writes, true, false, true},
		{asked + reads("direct=0 relay=0 staged=100") + stagedWrites, false, false, true},
		{asked + reads("direct=0 relay=100 staged=0") + writes, true, true, false},
		{asked + reads("direct=99 relay=0 staged=1") + writes, true, false, false},
		{asked + reads("direct=60 relay=40 staged=0") + stagedWrites, true, false, false},
		{asked + reads("direct=60 relay=40 staged=0") + writing("direct=89 relay=0 staged=11"), true, false, false},
		{asked + reads("direct=60 relay=40 staged=0") + writing("direct=91 relay=0 staged=9"), true, false, false},
		{asked + reads("direct=60 relay=40 staged=0") + writing("direct=0 relay=90 staged=10"), true, true, false},
		{asked + reads("direct=0 relay=0 staged=99") + writes, false, false, false},
		{asked + reads("direct=0 relay=0 staged=100"), false, false, false},
		{asked, false, false, false},
		{"", false, false, false},
	} {
		if err := judgeTorch(c.output, c.peer, c.direct); (err == nil) != c.ok {
			t.Errorf("%+v: %v", c, err)
		}
	}
}
