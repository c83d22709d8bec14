package health

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/rdma"
)

var bothWays = sys.Pause{RxPause: 1, TxPause: 1}

func (m *machine) says(parts ...string) {
	m.t.Helper()
	got, err := json.Marshal(m.port())
	m.must(err)
	for _, part := range parts {
		if !strings.Contains(string(got), part) {
			m.t.Errorf("no %s in %s", part, got)
		}
	}
}

func TestSettingsInJSON(t *testing.T) {
	m := newMachine(t)
	m.mlx5()
	m.dcbs["eth0"].Mode = new(uint8(8))
	m.dcbs["eth0"].ETS = &sys.ETS{PrioTc: [8]uint8{3: 1, 6: 2}, TcTsa: [8]uint8{sys.TSAETS, sys.TSAETS}, TcTxBw: [8]uint8{30, 70, 100}}
	m.says(`"transport":"roce","state":"active","physical_state":"linkup","gigabits_per_second":100,"mtu":null`,
		`{"index":1,"address":"fe80::200:ff:fe00:1","roce_v2":true,"interface":"eth0"},{"index":10,"address":"192.0.2.1","roce_v2":true,"interface":"eth0"}]`,
		`{"name":"eth0","mtu":4200,"pfc":[3],"pause":{"receive":false,"send":false,"negotiated":false},"trust":"dscp","dscp":[{"dscp":26,"priority":3}]`,
		`{"class":1,"priorities":[3],"algorithm":"ets","percent":70},{"class":2,"priorities":[6],"algorithm":"strict","percent":null}],"dcbx":"firmware"}`)

	m.pfc()
	m.apps()
	m.verbs = func() ([]rdma.Device, error) {
		return []rdma.Device{{Name: "dev", Ports: []rdma.Port{{Number: 1, MTU: 4096}, {Number: 2, MTU: 512}}}}, nil
	}
	m.says(`"mtu":4096`, `"pfc":[]`, `"trust":"pcp","dscp":[]`, `"lossless":false`)

	m.dcbs, m.pauses, m.stats = nil, nil, nil
	m.write("class/net/eth0/device/physfn", "")
	m.says(`"pfc":null,"pause":null,"trust":"unknown","dscp":null,"ets":null,"dcbx":"unknown","problem":"it is a virtual function`, `"lossless":null`,
		`"state":"absent","total":null,"increase":null,"per_second":null,"sources":[]`)

	m = newMachine(t)
	m.infiniBand()
	m.says(`"lid":26,"gids":[{"index":0,"address":"fe80::200:ff:fe00:1","roce_v2":false}],"links":[],"flows":[]`)
}

func TestAnOddDeviceSpoilsNoOther(t *testing.T) {
	m := newMachine(t)
	m.mlx5()
	m.spoil(port + "rate")
	m.spoil(port + "gids/0")
	m.write("class/infiniband/empty/node_type", "")
	m.write("class/infiniband/garbled/ports/10/state", "?")
	m.write("class/infiniband/garbled/ports/2/rate", "NaN Gb/sec")
	m.write("class/infiniband/leaving/ports/1/state", "4: ACTIVE")
	m.write("class/infiniband/leaving/ports/1/link_layer", "InfiniBand")
	m.write("class/infiniband/leaving/node_type", "1: CA")
	m.meanwhile = func() { m.remove("class/infiniband/leaving") }
	ports, got := m.all(), ""
	for _, p := range ports {
		got += fmt.Sprint(p.Device, "/", p.Number, " ", p.Verdict, ", ")
	}
	if _, err := json.Marshal(ports); err != nil || got != "dev/1 idle, empty/0 unknown, garbled/2 unknown, garbled/10 unknown, leaving/1 unknown, " {
		t.Error(got, err)
	}

	m.stack("vlan", "eth0")
	for _, names := range [][]string{{"dev"}, {"eth0"}, {"vlan", "dev"}} {
		if m.options.Devices = names; len(m.all()) != 1 || m.port().Device != "dev" {
			t.Error(names, m.all())
		}
	}
}

func TestRefusals(t *testing.T) {
	m := newMachine(t)
	if _, err := m.read(t.Context(), Options{}); !errors.Is(err, rdma.ErrNoNIC) {
		t.Error(err)
	}
	m.mlx5()
	for want, options := range map[string]Options{
		`"eth1"; the devices are dev`: {Devices: []string{"dev", "eth1"}}, "256": {TrafficClass: 256}, "negative": {Interval: -1},
	} {
		if _, err := m.read(t.Context(), options); !strings.Contains(fmt.Sprint(err), want) {
			t.Error(want, err)
		}
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	m.sleep = sleep
	if _, err := m.read(ctx, Options{Interval: time.Hour}); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}
