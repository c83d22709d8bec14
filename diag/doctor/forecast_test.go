package doctor

import (
	"errors"
	"io/fs"
	"slices"
	"testing"

	"github.com/peerlane/peerlane"
)

// reworded is the same error in other words.
type reworded struct {
	text string
	err  error
}

func (r reworded) Error() string { return r.text }
func (r reworded) Unwrap() error { return r.err }

func TestWordingDoesNotChangeForecast(t *testing.T) {
	for _, text := range []string{"the proof failed: wrong bytes", "wrong bytes came", peerlane.ErrNoPeerToPeer.Error() + ": wrong bytes"} {
		unproven := func(failed bool) []peerlane.Reason {
			return []peerlane.Reason{{Code: "unproven", Text: text, ProofFailed: failed}}
		}
		for _, c := range []struct {
			name                  string
			reasons               []peerlane.Reason
			err                   error
			route, proof, finding string
		}{
			{"staged after a failed proof", unproven(true), nil, "staged", "failed", "proof-failed"},
			{"staged without a proof", unproven(false), nil, "staged", "not-run", "path-staged"},
			{"refused after a failed proof", nil, refusedUnproven(text, true), "refused", "failed", "proof-failed"},
			{"refused without a proof", nil, refusedUnproven(text, false), "refused", "not-run", "path-staged"},
			{"refused in other words", nil, reworded{"no way", refusedUnproven(text, true)}, "refused", "failed", "proof-failed"},
			{"not planned", nil, &fs.PathError{Op: "read", Path: "/d/f", Err: errors.New(text)}, "failed", "not-run", "route-failed"},
		} {
			s := newScene()
			f := &s.path("/d/f", routeUnknown).Forecasts[0]
			f.Proof = proofNotRun
			var routes peerlane.Routes
			if c.err == nil {
				routes.Staged = trialSize
			}
			f.conclude(routes, c.reasons, c.err, 1, 1)
			if f.Route != c.route || f.Proof != c.proof || !slices.Equal(f.Reasons, []string{text}) {
				t.Errorf("%s, saying %q: got %+v, want route %s and proof %s", c.name, text, *f, c.route, c.proof)
			}
			if found := s.judge().Findings; len(found) != 1 || found[0].Code != c.finding {
				t.Errorf("%s, saying %q: got %+v, want %s", c.name, text, found, c.finding)
			}
		}
	}
}
