package doctor

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/nvme"
	"github.com/peerlane/peerlane/p2p"
)

// A Path is a file, block device or directory that was asked about.
type Path struct {
	Name string `json:"path"`
	// Sample is the file that was tried: "itself", "temporary" for an unnamed
	// one, the path of one in the directory, or empty if there was none.
	Sample string `json:"sample,omitempty"`
	// FileSystem is empty for a raw device, and Device, such as "md0", if there is none.
	FileSystem string  `json:"file_system,omitempty"`
	Device     string  `json:"device,omitempty"`
	Drives     []Drive `json:"drives"`
	// Forecasts has an entry for each GPU that CUDA shows, unless the path cannot be read.
	Forecasts []Forecast `json:"forecasts"`

	_ struct{}
}

// A Drive lies under a path.
type Drive struct {
	Name string `json:"name"`
	// Controllers holds the PCI functions that do its DMA. A remote drive's are NICs.
	Controllers []p2p.Address `json:"controllers"`

	_ struct{}
}

// A Forecast is what a read from a path into one GPU would do.
type Forecast struct {
	// GPU is the CUDA ordinal.
	GPU     int         `json:"gpu"`
	Address p2p.Address `json:"address"`
	// Route is the [peerlane.Route] that most bytes would take, "refused" under
	// policy p2p, "failed" or "unknown".
	Route string `json:"route"`
	// Proof is "passed", "partial" if some drives held no data to try, "failed" or "not-run".
	Proof   string   `json:"proof"`
	Reasons []string `json:"reasons"`

	_ struct{}
}

const (
	routeRefused = "refused"
	routeFailed  = "failed"
	routeUnknown = "unknown"

	proofPassed  = "passed"
	proofPartial = "partial"
	proofFailed  = "failed"
	proofNotRun  = "not-run"

	sampleItself    = "itself"
	sampleTemporary = "temporary"
)

// forecaster asks the router, with one small buffer on each GPU.
type forecaster struct {
	manager *peerlane.Manager // nil if the environment allows none
	gpus    []gpuFacts
	buffers map[int]*peerlane.Buffer
}

func forecast(ctx context.Context, manager *peerlane.Manager, gpus []gpuFacts, names []string) (paths []pathFacts) {
	f := forecaster{manager, gpus, map[int]*peerlane.Buffer{}}
	for _, name := range names {
		if ctx.Err() != nil {
			break
		}
		p := pathFacts{Path: Path{Name: name, Drives: []Drive{}, Forecasts: []Forecast{}}}
		p.err = bare(f.examine(ctx, &p))
		p.unsampled = bare(p.unsampled)
		paths = append(paths, p)
	}
	return paths
}

// bare drops the name from an error, which lets paths share a finding.
func bare(err error) error {
	if named, ok := errors.AsType[*fs.PathError](err); ok {
		return named.Err
	}
	return err
}

func (f *forecaster) examine(ctx context.Context, p *pathFacts) error {
	sample, err := p.openSample()
	if err != nil {
		return err
	}
	var file *peerlane.File
	var length int64
	var pieces []nvme.Sample
	if sample != nil {
		defer sample.Close()
		if err := p.inspect(sample); err != nil || f.manager == nil {
			return err
		}
		if file, err = f.manager.Adopt(sample); err != nil {
			return err
		}
		defer file.Close()
		if length, err = file.Size(); err != nil {
			return err
		}
		if p.volume.Obstacle == nil && length > 0 {
			// The router meets the same failure on its own descriptor, and stages.
			pieces, _ = p.volume.Locate(sample, 0, length, false)
			hole, err := sample.Seek(0, unix.SEEK_HOLE)
			p.holes = err == nil && hole < int64(p.size)
		}
	}
	for _, g := range f.gpus {
		if !g.cuda {
			continue
		}
		forecast := Forecast{GPU: g.ordinal, Address: g.Address, Route: routeUnknown, Proof: proofNotRun, Reasons: []string{}}
		if length > 0 {
			result, err := f.plan(ctx, g.ordinal, file, length, pieces)
			forecast.conclude(result.Routes, result.Reasons(), err, len(pieces), len(p.Drives))
		}
		p.Forecasts = append(p.Forecasts, forecast)
	}
	return nil
}

func (p *pathFacts) inspect(sample *os.File) (err error) {
	if p.volume, err = nvme.Inspect(sample); err != nil {
		return err
	}
	p.FileSystem, p.Device = p.volume.FileSystem, p.volume.Name
	for _, d := range p.volume.Drives {
		drive := Drive{Name: d.Name, Controllers: []p2p.Address{}}
		for _, c := range d.Controllers {
			if c.Address != (p2p.Address{}) {
				drive.Controllers = append(drive.Controllers, c.Address)
			}
		}
		p.Drives = append(p.Drives, drive)
	}
	return nil
}

// plan plans a read of the start of a file. A load of all of it would prove
// every drive that holds a part, so a piece on each of those comes first.
func (f *forecaster) plan(ctx context.Context, ordinal int, file *peerlane.File, length int64, pieces []nvme.Sample) (result peerlane.Result, err error) {
	if f.buffers[ordinal] == nil {
		if f.buffers[ordinal], err = f.manager.Alloc(ctx, ordinal, trialSize); err != nil {
			return result, err
		}
	}
	for _, piece := range append(slices.Clip(pieces), nvme.Sample{Length: trialSize}) {
		_, result, err = f.manager.Plan(ctx, peerlane.Request{
			File: file, FileOffset: piece.Offset, Length: min(piece.Length, length-piece.Offset), Buffer: f.buffers[ordinal],
		})
		if err != nil || result.Routes.Staged > 0 {
			break
		}
	}
	return result, err
}

// conclude reads a plan's outcome, for a file that has data on some of its drives.
func (f *Forecast) conclude(routes peerlane.Routes, reasons []peerlane.Reason, err error, some, drives int) {
	var most int64
	for route, bytes := range routes.All {
		if bytes > most {
			f.Route, most = string(route), bytes
		}
	}
	if reason, refused := peerlane.Obstacle(err); refused {
		f.Route, reasons = routeRefused, []peerlane.Reason{reason}
	} else if err != nil {
		f.Route, reasons = routeFailed, []peerlane.Reason{{Text: bare(err).Error()}}
	}
	for _, reason := range reasons {
		f.Reasons = append(f.Reasons, reason.Text)
	}
	switch peer := f.Route == string(peerlane.Direct) || f.Route == string(peerlane.Relay); {
	case peer && some == drives:
		f.Proof = proofPassed
	case peer && some > 0:
		f.Proof = proofPartial
	case slices.ContainsFunc(reasons, func(r peerlane.Reason) bool { return r.ProofFailed }):
		f.Proof = proofFailed
	}
}
