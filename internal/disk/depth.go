package disk

import (
	"runtime"

	"github.com/peerlane/peerlane/nvme"
)

const (
	// bytesPerDrive is the least in flight for each drive. With linkSeconds it covers
	// a drive's latency many times over. More would only delay cancellation.
	bytesPerDrive = 16 << 20
	linkSeconds   = 0.002
	// bytesPerCPU keeps each processor copying from a file system in memory.
	bytesPerCPU = 4 << 20
	// mostInFlight also serves storage that hides what is under it, such as NFS,
	// Lustre, FUSE and overlayfs. That may be many servers, milliseconds away.
	mostInFlight = 256 << 20

	leastDepth = 128
)

// inFlight returns how many bytes a volume is given at once by default.
func inFlight(v *nvme.Volume) int64 {
	switch {
	case inMemory(v):
		return min(max(bytesPerCPU*int64(runtime.NumCPU()), bytesPerDrive), mostInFlight/2)
	case len(v.Drives) == 0:
		return mostInFlight
	}
	return max(bytesPerDrive*int64(len(v.Drives)), min(int64(v.LinkGBps*1e9*linkSeconds), mostInFlight))
}

func inMemory(v *nvme.Volume) bool { return v.FileSystem == "tmpfs" || v.FileSystem == "ramfs" }
