// Package modeltest runs the model of diag/certify/model in a process of its own,
// which can give up privileges, and its neighbour in another.
//
// PEERLANE_MODEL_SEED chooses other seeds. PEERLANE_MODEL_STEPS sets the length of
// every run, and makes [Cases] return every combination.
package modeltest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/certify/model"
	"github.com/peerlane/peerlane/tests/standin"
)

const (
	seedVariable  = "PEERLANE_MODEL_SEED"
	stepsVariable = "PEERLANE_MODEL_STEPS"
	// These make the test binary play a part.
	subjectVariable   = "MODELTEST_SUBJECT"
	neighbourVariable = "MODELTEST_NEIGHBOUR"
)

// Limits are those that a process runs under.
type Limits string

const (
	// Unlimited has no limit on locked memory or, if that cannot be had outside the rig, the highest.
	Unlimited Limits = "unlimited"
	// LowMemlock may lock 64 KiB. Root becomes an ordinary user, except on real hardware.
	LowMemlock Limits = "low-memlock"
	// NoUring is refused io_uring, as in Docker's default profile.
	NoUring Limits = "no-uring"
)

// AllLimits lists them.
var AllLimits = []Limits{Unlimited, LowMemlock, NoUring}

// Case is one run of the model.
type Case struct {
	// Dir must be open to every user.
	Dir    string
	Route  peerlane.Route
	Limits Limits
	Origin model.Origin
	// Mapped has the neighbour store through a mapping.
	Mapped bool
	// Size is that of the file and of each buffer, by default the model's.
	Size  int64
	Steps int
	Seed  uint64
}

// Main is TestMain for a package that calls [Run].
func Main(m *testing.M) {
	var err error
	if how, ok := os.LookupEnv(neighbourVariable); ok {
		err = playNeighbour(how == "true")
	} else if text, ok := os.LookupEnv(subjectVariable); ok {
		err = playSubject(text)
	} else {
		standin.Main(m)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func number(t *testing.T, name string, otherwise uint64) uint64 {
	text := os.Getenv(name)
	if text == "" {
		return otherwise
	}
	n, err := strconv.ParseUint(text, 0, 64)
	if err != nil {
		t.Fatalf("%s: %v", name, err)
	}
	return n
}

// Cases returns a run of some steps for each route. As turn goes through three
// numbers in a row, each route meets every kind of limits and every origin.
func Cases(dir string, turn, steps int, routes ...peerlane.Route) (cases []Case) {
	origins := []model.Origin{model.Opened, model.Adopted, model.Created}
	long := os.Getenv(stepsVariable) != ""
	for r, route := range routes {
		for l, limits := range AllLimits {
			for o, origin := range origins {
				if long || l == (turn+r)%3 && o == (turn+2*r)%3 {
					cases = append(cases, Case{
						Dir: dir, Route: route, Limits: limits, Origin: origin, Mapped: (turn+r+l+o)%2 == 1,
						Steps: steps, Seed: uint64(100*turn + len(cases)),
					})
				}
			}
		}
	}
	return cases
}

// Run runs each case as a subtest.
func Run(t *testing.T, cases ...Case) {
	for _, c := range cases {
		c.Seed += 1000 * number(t, seedVariable, 0)
		c.Steps = int(number(t, stepsVariable, uint64(c.Steps)))
		name := fmt.Sprint(c.Route, ",", c.Limits, ",", c.Origin, map[bool]string{false: ",pwrite", true: ",mmap"}[c.Mapped])
		t.Run(name, func(t *testing.T) {
			text, _ := json.Marshal(c)
			cmd := exec.CommandContext(t.Context(), "/proc/self/exe")
			cmd.Env = append(os.Environ(), subjectVariable+"="+string(text))
			output, err := cmd.CombinedOutput()
			if t.Logf("%s", bytes.TrimSpace(output)); err != nil {
				t.Errorf("seed %d (%s=%d): %v", c.Seed, seedVariable, c.Seed/1000, err)
			}
		})
	}
}
