package nvme

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
)

// A Sample is a piece of a file that lies wholly on one drive. Offset and
// Length are multiples of the volume's OffsetAlign, so a read of a file's last
// block may come back short.
type Sample struct {
	Drive          int // an index into Volume.Drives
	Offset, Length int64
}

const (
	sampleBytes = 4096
	// sampleTries bounds the runs tried in one extent. Only a range's first
	// run, or a stack whose layers are misaligned, is too short for a sample.
	sampleTries = 64
)

// Locate returns one Sample, in the order of v.Drives, for each drive that
// holds written blocks of f within [offset, offset+length). With unwritten
// set, preallocated blocks count too. Holes, and anything past the end of the
// file, lie on no drive.
//
// A sample is at most 4 KiB, or one alignment unit if that is larger, and may
// reach outside the range by less than one unit.
//
// Locate first writes out the range's dirty pages, as a direct read would. An
// error from that is reported only once, so the caller must not drop it. A
// volume with an Obstacle returns that as the error.
func (v *Volume) Locate(f *os.File, offset, length int64, unwritten bool) ([]Sample, error) {
	var samples []Sample
	err := withDescriptor(f, func(fd int) (err error) {
		samples, err = v.LocateFD(fd, offset, length, unwritten)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("locate the blocks of %s: %w", f.Name(), err)
	}
	return samples, nil
}

// LocateFD is Locate for a bare descriptor.
func (v *Volume) LocateFD(fd int, offset, length int64, unwritten bool) ([]Sample, error) {
	switch {
	case v.Obstacle != nil:
		return nil, v.Obstacle
	case v.layout == nil || v.OffsetAlign <= 0:
		return nil, errors.New("the volume did not come from Inspect")
	case offset < 0 || length < 0:
		return nil, fmt.Errorf("offset %d or length %d is negative", offset, length)
	}
	size, err := v.sizeOf(fd)
	if err != nil {
		return nil, err
	}
	if length = min(length, size-offset); length <= 0 {
		return nil, nil
	}
	unit := v.OffsetAlign
	r := span{offset / unit * unit, (offset + length + unit - 1) / unit * unit}
	s := newSampler(v.layout, len(v.Drives), unit)
	if v.FileSystem == "" {
		s.extent(r, r.start)
	} else if err := s.file(fd, r, unwritten); err != nil {
		return nil, err
	}
	return s.result(v.Drives)
}

// sizeOf returns the size of a file, having checked that it is on v.
func (v *Volume) sizeOf(fd int) (int64, error) {
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return 0, err
	}
	switch kind := st.Mode & unix.S_IFMT; {
	case v.FileSystem == "" && kind == unix.S_IFBLK && st.Rdev == v.Device:
		return sys.BlockDeviceSize(fd)
	case v.FileSystem != "" && kind == unix.S_IFREG && st.Dev == v.Device:
		return st.Size, nil
	}
	return 0, fmt.Errorf("it is not on the inspected volume, %s", v.Name)
}

// A sampler looks through extents for one sample per drive.
type sampler struct {
	layout  *layout
	unit    int64
	samples []Sample // by drive; Length is 0 until one is found
	touched []bool   // by drive: it holds some of the data
	missing int
}

func newSampler(l *layout, drives int, unit int64) *sampler {
	return &sampler{layout: l, unit: unit, samples: make([]Sample, drives), touched: make([]bool, drives), missing: drives}
}

func (s *sampler) file(fd int, r span, unwritten bool) error {
	// The flush has to come first: dirty data looks unwritten over preallocated
	// blocks, and over shared blocks it is about to move. FIEMAP_FLAG_SYNC would
	// write the whole file.
	if err := unix.SyncFileRange(fd, r.start, r.end-r.start, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT); err != nil {
		return fmt.Errorf("write out dirty pages: %w", err)
	}
	skip := uint32(sys.ExtentUnmapped)
	if !unwritten {
		skip |= sys.ExtentUnwritten
	}
	var fiemap sys.Fiemap
	for r.start < r.end {
		extents, err := fiemap.Read(fd, r.start, r.end-r.start)
		if err != nil {
			return fmt.Errorf("FIEMAP: %w", err)
		}
		if len(extents) == 0 {
			break
		}
		for _, e := range extents {
			logical := int64(e.Logical)
			part := span{max(logical, r.start), min(logical+int64(e.Length), r.end)}
			if e.Flags&skip == 0 {
				s.extent(part, int64(e.Physical)+part.start-logical)
			}
			if s.missing == 0 || e.Flags&sys.ExtentLast != 0 {
				return nil
			}
			r.start = part.end
		}
	}
	return nil
}

// extent offers the part of the file that starts at physical on the device.
func (s *sampler) extent(part span, physical int64) {
	shift := physical - part.start
	for drive := range s.samples {
		rest := span{physical, part.end + shift}
		for try := 0; try < sampleTries && s.samples[drive].Length == 0; try++ {
			run, ok := s.layout.first(drive, rest)
			if !ok {
				break
			}
			s.touched[drive] = true
			start := (run.start - shift + s.unit - 1) / s.unit * s.unit
			if length := min(run.end-shift-start, max(sampleBytes, s.unit)) / s.unit * s.unit; length > 0 {
				s.samples[drive] = Sample{Drive: drive, Offset: start, Length: length}
				s.missing--
			}
			rest.start = run.end
		}
	}
}

// result fails rather than leave out a drive that holds data: the caller would
// use that drive unproven.
func (s *sampler) result(drives []Drive) ([]Sample, error) {
	var found []Sample
	for drive, sample := range s.samples {
		if sample.Length > 0 {
			found = append(found, sample)
		} else if s.touched[drive] {
			return nil, fmt.Errorf("%s holds part of the range, but no whole aligned block of %d bytes", drives[drive].Name, s.unit)
		}
	}
	return found, nil
}
