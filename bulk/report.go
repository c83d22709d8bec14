package bulk

import (
	"time"

	"github.com/peerlane/peerlane"
)

// Report says what was moved, and which way. Its JSON is that of the commands.
type Report struct {
	Bytes   int64           `json:"bytes"`
	Seconds float64         `json:"seconds"`
	Routes  peerlane.Routes `json:"routes"`
	Cached  int64           `json:"cached,omitempty"`
	// Reasons holds the text of each of the StepDowns.
	Reasons   []string          `json:"reasons"`
	StepDowns []peerlane.Reason `json:"step_downs"`

	_ struct{}
}

// NewReport returns the report of transfers that took so long in all.
func NewReport(s peerlane.Summary, took time.Duration) Report {
	r := Report{Bytes: s.Bytes, Seconds: took.Seconds(), Routes: s.Routes, Cached: s.Cached, Reasons: []string{}, StepDowns: []peerlane.Reason{}}
	for _, reason := range s.Reasons {
		r.Reasons, r.StepDowns = append(r.Reasons, reason.Text), append(r.StepDowns, reason)
	}
	return r
}

// FileReport is the report of one whole file.
type FileReport struct {
	Path string `json:"path"`
	Report

	_ struct{}
}
