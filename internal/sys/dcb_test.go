package sys

import (
	"encoding/binary"
	"errors"
	"reflect"
	"testing"

	"golang.org/x/sys/unix"
)

func TestDCBMatchesItsHeader(t *testing.T) {
	layouts := map[string]any{"dcbmsg": dcbMessage{}, "ieee_ets": ETS{}, "ieee_pfc": PFC{}, "dcb_app": App{}, "ifla_vlan_qos_mapping": vlanMapping{}}
	matchHeader(t, map[string]uintptr{
		"DCB_CMD_IEEE_GET": dcbIEEEGet, "DCB_ATTR_IFNAME": dcbInterface, "DCB_ATTR_IEEE": dcbIEEE, "DCB_ATTR_DCBX": dcbMode,
		"DCB_ATTR_IEEE_ETS": dcbETS, "DCB_ATTR_IEEE_PFC": dcbPFC, "DCB_ATTR_IEEE_APP_TABLE": dcbAppTable, "DCB_ATTR_IEEE_APP": dcbApp,
		"IEEE_8021QAZ_APP_SEL_ETHERTYPE": AppEtherType, "IEEE_8021QAZ_APP_SEL_DGRAM": AppUDPPort,
		"IEEE_8021QAZ_APP_SEL_ANY": AppAnyPort, "IEEE_8021QAZ_APP_SEL_DSCP": AppDSCP,
		"IEEE_8021QAZ_TSA_STRICT": TSAStrict, "IEEE_8021QAZ_TSA_CB_SHAPER": TSAShaper, "IEEE_8021QAZ_TSA_ETS": TSAETS, "IEEE_8021QAZ_TSA_VENDOR": TSAVendor,
		"DCB_CAP_DCBX_HOST": DCBXHost,
	}, layouts, "-include", "linux/dcbnl.h", "-include", "linux/if_link.h")
	// Package binary knows of no padding but what is spelled out.
	for name, value := range layouts {
		if binary.Size(value) != int(reflect.TypeOf(value).Size()) {
			t.Errorf("%s has hidden padding", name)
		}
	}
}

func TestLoopbackHasNoDCBAndIsNoVLAN(t *testing.T) {
	if _, err := ReadDCB("lo"); !errors.Is(err, unix.EOPNOTSUPP) {
		t.Error(err)
	}
	if egress, err := VLANEgress("lo"); egress != nil || err != nil {
		t.Error(egress, err)
	}
	if _, err := VLANEgress("no such one"); !errors.Is(err, unix.ENODEV) {
		t.Error(err)
	}
}
