package sys

import (
	"encoding/binary"
	"errors"
	"structs"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From <linux/ethtool.h>. Names and values follow headers of these sizes, which end with their count.
const (
	ethtoolStatisticsSet = 1
	ethtoolNameSize      = 32
	ethtoolNamesHeader   = 12
	ethtoolValuesHeader  = 8
)

// Pause is struct ethtool_pauseparam.
type Pause struct {
	_                              structs.HostLayout
	Cmd, Autoneg, RxPause, TxPause uint32
}

// ethtoolRequest is struct ifreq. Data must stay a pointer, so that it follows a
// stack that moves: safchain/ethtool makes it an integer, and then returns zeros.
type ethtoolRequest struct {
	_    structs.HostLayout
	Name [unix.IFNAMSIZ]byte
	Data unsafe.Pointer
	_    [16]byte
}

func ethtool(name string, data unsafe.Pointer) error {
	request := ethtoolRequest{Data: data}
	if copy(request.Name[:], name) == len(request.Name) {
		return unix.ENODEV
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return errno
	}
	return nil
}

// ReadPause returns what `ethtool -a` would show. It needs no privilege.
func ReadPause(name string) (Pause, error) {
	pause := Pause{Cmd: unix.ETHTOOL_GPAUSEPARAM}
	err := ethtool(name, unsafe.Pointer(&pause))
	return pause, err
}

// ReadStatistics returns what `ethtool -S` would show. It needs no privilege, and
// fails with EOPNOTSUPP if the driver has none.
func ReadStatistics(name string) (map[string]uint64, error) {
	info := unix.EthtoolDrvinfo{Cmd: unix.ETHTOOL_GDRVINFO}
	if err := ethtool(name, unsafe.Pointer(&info)); err != nil {
		return nil, err
	}
	// The kernel writes as many as the driver has by then, whatever the room. This
	// leaves enough for one that gains hundreds of queues in between.
	room := int(info.N_stats) + 1<<16
	names, values := make([]byte, ethtoolNamesHeader+room*ethtoolNameSize), make([]byte, ethtoolValuesHeader+room*8)
	order := binary.NativeEndian
	order.PutUint32(names, unix.ETHTOOL_GSTRINGS)
	order.PutUint32(names[4:], ethtoolStatisticsSet)
	order.PutUint32(values, unix.ETHTOOL_GSTATS)
	for _, buffer := range [][]byte{names, values} {
		if err := ethtool(name, unsafe.Pointer(&buffer[0])); err != nil {
			return nil, err
		}
	}
	if order.Uint32(names[ethtoolNamesHeader-4:]) != info.N_stats || order.Uint32(values[ethtoolValuesHeader-4:]) != info.N_stats {
		return nil, errors.New("the statistics changed while they were read")
	}
	statistics := make(map[string]uint64, info.N_stats)
	for i := range int(info.N_stats) {
		statistics[unix.ByteSliceToString(names[ethtoolNamesHeader+i*ethtoolNameSize:][:ethtoolNameSize])] = order.Uint64(values[ethtoolValuesHeader+i*8:])
	}
	return statistics, nil
}
