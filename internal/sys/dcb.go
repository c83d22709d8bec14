package sys

import (
	"encoding/binary"
	"errors"
	"structs"

	"github.com/mdlayher/netlink"
	"github.com/mdlayher/netlink/nlenc"
	"golang.org/x/sys/unix"
)

// From <linux/dcbnl.h>.
const (
	dcbIEEEGet = 21

	dcbInterface = 1
	dcbIEEE      = 13
	dcbMode      = 14

	dcbETS      = 1
	dcbPFC      = 2
	dcbAppTable = 3
	dcbApp      = 1

	// What an App's Protocol is.
	AppEtherType = 1
	AppUDPPort   = 3
	AppAnyPort   = 4
	AppDSCP      = 5

	// How a traffic class is served.
	TSAStrict = 0
	TSAShaper = 1
	TSAETS    = 2
	TSAVendor = 255

	// DCBXHost is the bit of a mode that leaves the settings to the host.
	DCBXHost = 1
)

type dcbMessage struct {
	_              structs.HostLayout
	DcbFamily, Cmd uint8
	DcbPad         uint16
}

// ETS is struct ieee_ets.
type ETS struct {
	_                               structs.HostLayout
	Willing, EtsCap, Cbs            uint8
	TcTxBw, TcRxBw, TcTsa, PrioTc   [8]uint8
	TcRecoBw, TcRecoTsa, RecoPrioTc [8]uint8
}

// PFC is struct ieee_pfc.
type PFC struct {
	_                     structs.HostLayout
	PfcCap, PfcEn, Mbc, _ uint8
	Delay, _              uint16
	Requests, Indications [8]uint64
}

// App is struct dcb_app, which gives some traffic a priority.
type App struct {
	_                  structs.HostLayout
	Selector, Priority uint8
	Protocol           uint16
}

// DCB is an interface's data center bridging. What its driver does not tell is nil.
type DCB struct {
	ETS  *ETS
	PFC  *PFC
	Apps []App
	Mode *uint8
}

// ReadDCB returns what `dcb` would show. It needs no privilege, and fails with
// EOPNOTSUPP if the driver or the kernel has no DCB.
func ReadDCB(name string) (DCB, error) {
	reply, err := askRouting(unix.RTM_GETDCB, dcbMessage{Cmd: dcbIEEEGet}, dcbInterface, name)
	if err != nil {
		return DCB{}, err
	}
	ieee, err := byType(reply[dcbIEEE])
	if err != nil {
		return DCB{}, err
	}
	apps, err := listOf[App](ieee[dcbAppTable], dcbApp)
	return DCB{ETS: decoded[ETS](ieee[dcbETS]), PFC: decoded[PFC](ieee[dcbPFC]), Apps: apps, Mode: decoded[uint8](reply[dcbMode])}, err
}

// VLANEgress returns the priority that a VLAN interface puts in the tag for each
// of the kernel's own priorities. The map is nil for any other kind of interface.
func VLANEgress(name string) (map[int]int, error) {
	reply, err := askRouting(unix.RTM_GETLINK, unix.IfInfomsg{}, unix.IFLA_IFNAME, name)
	if err != nil {
		return nil, err
	}
	info, err := byType(reply[unix.IFLA_LINKINFO])
	if err != nil || unix.ByteSliceToString(info[unix.IFLA_INFO_KIND]) != "vlan" {
		return nil, err
	}
	vlan, err := byType(info[unix.IFLA_INFO_DATA])
	if err != nil {
		return nil, err
	}
	mappings, err := listOf[vlanMapping](vlan[unix.IFLA_VLAN_EGRESS_QOS], unix.IFLA_VLAN_QOS_MAPPING)
	egress := map[int]int{}
	for _, m := range mappings {
		egress[int(m.From)] = int(m.To)
	}
	return egress, err
}

type vlanMapping struct {
	_        structs.HostLayout
	From, To uint32
}

// askRouting sends a header and an interface's name, and returns the attributes that follow the reply's header.
func askRouting(command netlink.HeaderType, header any, attribute uint16, name string) (map[uint16][]byte, error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	start, err := binary.Append(nil, binary.NativeEndian, header)
	if err != nil {
		return nil, err
	}
	arguments, err := netlink.MarshalAttributes([]netlink.Attribute{{Type: attribute, Data: nlenc.Bytes(name)}})
	if err != nil {
		return nil, err
	}
	replies, err := conn.Execute(netlink.Message{Header: netlink.Header{Type: command, Flags: netlink.Request}, Data: append(start, arguments...)})
	if err != nil {
		return nil, err
	}
	if len(replies) != 1 || len(replies[0].Data) < len(start) {
		return nil, errors.New("the kernel's reply is malformed")
	}
	return byType(replies[0].Data[len(start):])
}

// decoded returns nil if the attribute is missing or short.
func decoded[T any](data []byte) *T {
	value := new(T)
	if _, err := binary.Decode(data, binary.NativeEndian, value); err != nil {
		return nil
	}
	return value
}

// listOf decodes those of some nested attributes that have one type.
func listOf[T any](data []byte, attribute uint16) (list []T, err error) {
	attributes, err := netlink.UnmarshalAttributes(data)
	for _, a := range attributes {
		if value := decoded[T](a.Data); a.Type == attribute && value != nil {
			list = append(list, *value)
		}
	}
	return list, err
}
