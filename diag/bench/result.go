package bench

import (
	"time"

	"github.com/peerlane/peerlane"
)

// Result is what one benchmark measured, over all its paths.
type Result struct {
	Write  bool  `json:"write"`
	Random bool  `json:"random"`
	Block  int64 `json:"block"`
	Depth  int   `json:"depth"`
	// Interrupted is set if the benchmark was stopped before its time.
	Interrupted bool `json:"interrupted"`

	Bytes          int64   `json:"bytes"`
	Requests       int64   `json:"requests"`
	Seconds        float64 `json:"seconds"`
	BytesPerSecond float64 `json:"bytes_per_second"`
	IOPS           float64 `json:"iops"`
	// LimitBytesPerSecond is the most that the PCIe links could carry, or nil if
	// that is unknown. The drives themselves may be slower.
	LimitBytesPerSecond *float64 `json:"limit_bytes_per_second"`
	Latency             Latency  `json:"latency_seconds"`

	// CPUSeconds, user and system, and Allocations are those of the whole process.
	CPUSeconds       float64 `json:"cpu_seconds"`
	CPUSecondsPerGiB float64 `json:"cpu_seconds_per_gib"`
	Allocations      uint64  `json:"allocations"`

	Routes peerlane.Routes `json:"routes"`
	// Reasons holds the text of each of the StepDowns.
	Reasons   []string          `json:"reasons"`
	StepDowns []peerlane.Reason `json:"step_downs"`
	// Warnings say where the figures are not those of a drive.
	Warnings []string `json:"warnings"`
	Files    []File   `json:"files"`

	_ struct{}
}

// File is the share of one path and one GPU in a result.
type File struct {
	Path string `json:"path"`
	// GPU is nil for host memory.
	GPU            *int    `json:"gpu"`
	Bytes          int64   `json:"bytes"`
	BytesPerSecond float64 `json:"bytes_per_second"`

	_ struct{}
}

// Latency is the time from a request's submission to its completion, in
// seconds. Percentiles are right to within 1%.
type Latency struct {
	Mean  float64 `json:"mean"`
	P50   float64 `json:"p50"`
	P90   float64 `json:"p90"`
	P99   float64 `json:"p99"`
	P999  float64 `json:"p99_9"`
	P9999 float64 `json:"p99_99"`
	Max   float64 `json:"max"`

	_ struct{}
}

// Bin counts the latencies from Least seconds up to, but not including, Below.
type Bin struct {
	Least float64 `json:"least"`
	Below float64 `json:"below"`
	Count int64   `json:"count"`

	_ struct{}
}

// add counts a stream's bytes and routes.
func (r *Result) add(s *stream, took time.Duration) {
	file := File{Path: s.target.path, Bytes: s.summary.Bytes, BytesPerSecond: float64(s.summary.Bytes) / took.Seconds()}
	if ordinal := s.buffer.GPU(); ordinal >= 0 {
		file.GPU = &ordinal
	}
	r.Files = append(r.Files, file)
	r.Bytes += file.Bytes
	r.Routes.Add(s.summary.Routes)
reasons:
	for _, reason := range s.summary.Reasons {
		for i := range r.StepDowns {
			if known := &r.StepDowns[i]; known.Text == reason.Text && known.Route == reason.Route {
				known.Bytes += reason.Bytes
				continue reasons
			}
		}
		r.Reasons, r.StepDowns = append(r.Reasons, reason.Text), append(r.StepDowns, reason)
	}
}
