package report

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/peerlane/peerlane/p2p"
)

// MaxSize is the most bytes of a report that are held in memory. Of an archive or
// an nvidia-bug-report.log only the parts that are read count, and the whole may
// unpack to 8 GiB.
const MaxSize = 64 << 20

// MaxPairs is the most pairs with a GPU in them that reports may describe.
const MaxPairs = 1_000_000

var (
	// ErrTooLarge refuses a report that needs more than MaxSize.
	ErrTooLarge = errors.New("the report's description of the machine is larger than 64 MiB")

	errTooMany = fmt.Errorf("the report lists more than %d PCI functions", maxFunctions)
	errEmpty   = errors.New("the report is empty")
)

// Open describes a machine for people, with model names. Given no reports, it
// surveys the running system, helped by options. Otherwise it merges the
// reports, which must be of one machine; where two differ on a setting, the
// first counts. A report is a file of any known format, a directory that holds
// sys/ or a sosreport, or "-" for standard input.
func Open(reports []string, options Options) (*p2p.Machine, error) {
	if len(reports) == 0 {
		d, err := readLive(options, survey("/sys"))
		if err != nil {
			return nil, err
		}
		d.nameModels()
		return d.machine(), nil
	}
	merged := newDraft()
	for _, name := range reports {
		d, err := readReport(name)
		if err == nil {
			err = merged.merge(d)
		}
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathErr.Err
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
	}
	merged.nameModels()
	m := merged.machine()
	gpus, others := int64(len(m.Devices(p2p.GPU))), int64(len(m.Devices(p2p.NVMe, p2p.NIC)))
	if pairs := gpus*(gpus-1)/2 + gpus*others; pairs > MaxPairs {
		return nil, fmt.Errorf("the report's %d GPUs and %d drives and NICs make %d pairs, and the limit is %d", gpus, others, pairs, MaxPairs)
	}
	return m, nil
}

func readReport(name string) (*draft, error) {
	f := os.Stdin
	if name != "-" {
		var err error
		if f, err = os.Open(name); err != nil {
			return nil, err
		}
		defer f.Close()
	}
	info, err := f.Stat()
	switch {
	case err != nil:
		return nil, err
	case info.IsDir():
		jail, err := os.OpenRoot(name)
		if err != nil {
			return nil, err
		}
		defer jail.Close()
		return readTree(directory{jail: jail})
	}
	return read(f, maxUnpacked)
}
