package route

import (
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/dmaplan"
	"github.com/peerlane/peerlane/internal/sys"
)

// driveFaults explains the numbers that Linux's block layer passes up in place
// of EIO. Their usual texts mislead: a bad sector reads "no data available".
var driveFaults = map[unix.Errno]string{
	unix.ENODATA:   "the drive reports a media error",
	unix.EILSEQ:    "the data failed its integrity check",
	unix.ETIMEDOUT: "the drive timed out",
	unix.ENOLINK:   "the path to the drive failed",
	unix.EREMOTEIO: "the drive refused the command",
	unix.EBADE:     "another host has reserved the drive",
	unix.ENODEV:    "the drive has gone",
}

// driveError matches EIO first, and then the kernel's own number.
type driveError struct{ errno unix.Errno }

func (e driveError) Error() string   { return unix.EIO.Error() + ": " + driveFaults[e.errno] }
func (e driveError) Unwrap() []error { return []error{unix.EIO, e.errno} }

// explain turns every failure of a drive into an error that matches EIO.
func (f *File) explain(err error) error {
	// An unplugged device has no length, so its reads end early and its writes find no room.
	if f.deviceSize > 0 && (err == io.ErrUnexpectedEOF || err == unix.ENOSPC) {
		if size, failure := sys.BlockDeviceSize(f.fd); failure == nil && size == 0 {
			return driveError{unix.ENODEV}
		}
	}
	// Without a block device, as on NFS or FUSE, the numbers mean what they say.
	if errno, ok := err.(unix.Errno); ok && driveFaults[errno] != "" && len(f.Volume.Drives) > 0 {
		return driveError{errno}
	}
	return err
}

var errTurnedReadOnly = fmt.Errorf("%w since the file was opened", unix.EROFS)

// storageFault returns the cause of err if that lies in the file, its file
// system or its drives, where no other route would avoid it.
func storageFault(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return io.ErrUnexpectedEOF
	}
	if err == errTurnedReadOnly {
		return err
	}
	errno, _ := errors.AsType[unix.Errno](err)
	if errno == unix.EIO || errno == unix.ENOSPC || errno == unix.EDQUOT || driveFaults[errno] != "" {
		return errno
	}
	return nil
}

// retry is one job's share of a flight that failed. It counts as flying.
type retry struct {
	dmaplan.Range
	job *job
}

// separate takes a failed flight apart, so that a bad sector fails only the job
// that needs it, and reports whether it did. Even one job's flight may have
// shared a command with its neighbours, because the kernel merges too.
func (l *lane) separate(f *flight) bool {
	if l.retrying || f.op.Err == io.ErrUnexpectedEOF || f.op.Err == unix.ETIMEDOUT {
		return false
	}
	for i, s := range f.Segments {
		if j := f.jobs[s.Index]; i > 0 && j == l.retries[len(l.retries)-1].job {
			l.retries[len(l.retries)-1].Length += s.Length
			j.flying--
		} else {
			l.retries = append(l.retries, retry{s.Range, j})
		}
	}
	l.recycle(f)
	return true
}

// launchRetries gives the drive one retry at a time, with nothing to merge with.
func (l *lane) launchRetries() {
	for len(l.retries) > 0 && len(l.spare) == len(l.flights) {
		r := &l.retries[0]
		j := r.job
		if err := j.stopped(l.batch.epoch.Load()); err != nil {
			l.lose(j, r.FileOffset, r.Length, err)
			r.Length = 0
		} else {
			f := l.newFlight(j.group)
			r.Range = r.After(f.add(j, r.Range))
			l.bytes, l.retrying = f.Length, true
			if !l.launch(f) {
				l.starved = f
			}
		}
		if r.Length == 0 {
			*r, l.retries = retry{}, l.retries[1:]
			l.touchDown(j)
		}
	}
}

// A loss is what a job has planned and not moved.
type loss struct{ first, bytes int64 }

// lose records that bytes of a job, from a file offset, did not arrive.
func (l *lane) lose(j *job, offset, bytes int64, err error) {
	if j.Err == nil {
		j.Err = err
	}
	if known, ok := l.losses[j]; ok {
		offset, bytes = min(offset, known.first), bytes+known.bytes
	}
	l.losses[j] = loss{offset, bytes}
}

// recount leaves a job that has lost bytes with a count of those before the
// first, although later flights may have landed. Callers take a count to mean
// the start of the range.
func (l *lane) recount(j *job) {
	lost, ok := l.losses[j]
	if !ok {
		return
	}
	delete(l.losses, j)
	planned := lost.bytes
	for _, n := range j.Tally.Bytes {
		planned += n
	}
	if j.FileOffset-lost.bytes == lost.first {
		return // nothing after it has landed
	}
	clear(j.Tally.Bytes[:])
	j.Tally.gapBytes = 0
	for request := range j.group.planner.Plan([]dmaplan.Range{j.After(-planned)}) {
		for _, s := range request.Segments {
			if s.FileOffset >= lost.first {
				return
			}
			j.Tally.count(request.Route, s.Cause, min(s.Length, lost.first-s.FileOffset))
		}
	}
}
