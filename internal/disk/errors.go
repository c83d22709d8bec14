package disk

import (
	"errors"
	"fmt"
	"io"
	"io/fs"

	"golang.org/x/sys/unix"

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

// wrap names the file in an error, except in io.EOF, which callers compare.
func (f *File) wrap(op string, err error) error {
	if _, named := err.(*fs.PathError); named || err == nil || err == io.EOF {
		return err
	}
	// A direct read first writes out what is cached, which a failed ext4 refuses.
	if op == "read" && err == unix.EROFS {
		err = fmt.Errorf("%w: the file system has failed, and is now a %w", unix.EIO, err)
	}
	return &fs.PathError{Op: op, Path: f.Name, Err: f.explain(err)}
}

// explain turns every failure of a drive into an error that matches EIO.
func (f *File) explain(err error) error {
	// An unplugged device has no length, so its reads end early and its writes find no room.
	if f.deviceSize > 0 && (err == io.ErrUnexpectedEOF || err == unix.ENOSPC) {
		if size, failure := sys.BlockDeviceSize(f.main.FD); failure == nil && size == 0 {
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
