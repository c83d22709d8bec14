package health

import (
	"flag"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

func init() {
	flag.Set("rapid.seed", "1")
	flag.Set("rapid.nofailfile", "true")
}

func TestEachNICsCounters(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/fabric.md")
	if err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		nic     func(*machine)
		absent  string
		verdict Verdict
	}{
		"mlx5":    {(*machine).mlx5, "", Idle},
		"bnxt_re": {(*machine).bnxt, "retransmissions link_downs pause_storms pcie_stalls", Idle},
		"irdma": {(*machine).irdma, "out_of_sequence sequence_naks missing_responses ack_timeouts retransmissions no_receive_posted " +
			"send_discards link_downs time_paused time_pausing pause_storms pcie_stalls", Unknown},
		"InfiniBand": {(*machine).infiniBand, "out_of_sequence sequence_naks missing_responses ack_timeouts retransmissions no_receive_posted", Idle},
	} {
		m := newMachine(t)
		c.nic(m)
		p := m.port()
		var missing []string
		for _, counter := range p.Counters {
			if counter.State == absent && counter.Total == nil && counter.Increase == nil && counter.PerSecond == nil {
				missing = append(missing, counter.Name)
			} else if counter.State != measured || show(counter.PerSecond) != "0" || *counter.Total == 0 {
				t.Errorf("%s: %+v", name, counter)
			}
			if !strings.Contains(string(manual), "`"+counter.Name+"`") {
				t.Errorf("the manual lacks %s", counter.Name)
			}
		}
		if strings.Join(missing, " ") != c.absent || p.Verdict != c.verdict {
			t.Errorf("%s is %s and lacks %q", name, p.Verdict, missing)
		}
	}
}

// changes sets files of the port, and statistics of eth0, between the readings.
func (m *machine) changes(values map[string]any) {
	m.meanwhile = func() {
		for name, value := range values {
			if strings.Contains(name, "/") {
				m.write(port+name, value)
			} else {
				m.stats["eth0"][name] = uint64(value.(int))
			}
		}
	}
}

func TestRatesAndVerdicts(t *testing.T) {
	type values = map[string]any
	mlx5, infiniBand := (*machine).mlx5, (*machine).infiniBand
	nearWrap := func(m *machine) { m.mlx5(); m.write(hwDir+"out_of_sequence", math.MaxUint32-5) }
	for name, c := range map[string]struct {
		nic     func(*machine)
		changes values
		// want is a counter's name, state and rate.
		want    string
		verdict Verdict
		says    string
	}{
		"words of data":   {mlx5, values{"counters/port_xmit_data": 1500}, "bytes_sent measured 1000", Healthy, "priority 3"},
		"bytes of data":   {(*machine).bnxt, values{"hw_counters/tx_bytes": 1500}, "bytes_sent measured 250", Healthy, ""},
		"two families":    {(*machine).irdma, values{"hw_counters/ip4InOctets": 1010, "hw_counters/ip6InOctets": 1020}, "bytes_received measured 15", Unknown, "lacks"},
		"loss":            {mlx5, values{"hw_counters/packet_seq_err": 1001, "rx_prio3_pause": 2000}, "sequence_naks measured 0.5", Dropping, "sequence_naks rose by 1"},
		"no receive":      {mlx5, values{"hw_counters/out_of_buffer": 1004}, "no_receive_posted measured 2", SlowReceiver, "not ready"},
		"discards":        {mlx5, values{"rx_prio3_discards": 1008}, "receive_discards measured 4", Dropping, ""},
		"TCP's discards":  {mlx5, values{"rx_prio0_discards": 1008}, "receive_discards measured 0", Idle, ""},
		"pauses":          {mlx5, values{"rx_prio3_pause_duration": 5000}, "time_paused measured 2000", Congested, ""},
		"bnxt's pauses":   {(*machine).bnxt, values{"rx_pfc_ena_frames_pri3": 1002, "rx_pause_frames": 5000}, "pauses_received measured 1", Congested, ""},
		"CNPs":            {(*machine).irdma, values{"hw_counters/cnpHandled": 1100}, "cnps_received measured 50", Congested, ""},
		"credits":         {infiniBand, values{"counters/port_xmit_wait": 1002}, "credit_waits measured 1", Congested, ""},
		"busy InfiniBand": {infiniBand, values{"counters/port_rcv_packets": 1002}, "packets_received measured 1", Healthy, "credits"},
		"others' priority": {func(m *machine) { m.mlx5(); m.options.TrafficClass = 0 }, values{"rx_prio3_discards": 1002},
			"receive_discards measured 1", Dropping, "(eth0:rx_prio3_discards)"},
		"global pauses": {func(m *machine) { m.bnxt(); m.pfc(); m.globalPause(1, 1, 0) }, values{"rx_pause_frames": 1006},
			"pauses_received measured 3", Congested, ""},
		"a bond of both kinds": {func(m *machine) {
			m.mlx5()
			m.ethernet("eth1", "rx_global_pause tx_global_pause")
			m.dcbs["eth1"].PFC.PfcEn, m.pauses["eth1"] = 0, bothWays
			m.stack("bond", "eth0")
			m.stack("bond", "eth1")
		}, values{"rx_prio3_pause": 1002}, "pauses_received measured 1", Congested, ""},

		"a wrap":             {nearWrap, values{"hw_counters/out_of_sequence": 4}, "out_of_sequence measured 5", Dropping, "by 10"},
		"a reset, near one":  {nearWrap, values{"hw_counters/out_of_sequence": 0, "hw_counters/np_cnp_sent": 0}, "out_of_sequence reset nil", Unknown, "reset"},
		"a reset":            {mlx5, values{"hw_counters/out_of_sequence": 3, "counters/port_xmit_data": 2000}, "out_of_sequence reset nil", Unknown, "reset"},
		"a ceiling":          {func(m *machine) { m.infiniBand(); m.write(port+"counters/port_rcv_errors", 65535) }, nil, "receive_errors saturated nil", Unknown, "ceiling"},
		"reaching a ceiling": {infiniBand, values{"counters/link_downed": 255}, "link_downs saturated nil", Dropping, "link_downs rose"},
		"data past 32 bits":  {infiniBand, values{"counters/port_rcv_data": 1<<32 + 1000}, "bytes_received measured 8.589934592e+09", Healthy, ""},
		"no PMA":             {func(m *machine) { m.infiniBand(); m.write(port+"counters/port_rcv_errors", "N/A (no PMA)") }, nil, "receive_errors absent nil", Unknown, "lacks"},
		"a garbled counter":  {mlx5, values{"hw_counters/np_cnp_sent": "x"}, "cnps_sent unreadable nil", Unknown, "cnps_sent"},
		"a failing counter":  {func(m *machine) { m.mlx5(); m.spoil(hwDir + "out_of_buffer") }, nil, "no_receive_posted unreadable nil", Unknown, ""},
		"failing ethtool":    {func(m *machine) { m.mlx5(); m.statsErr = unix.EIO }, nil, "pauses_sent unreadable nil", Unknown, ""},
		"no ethtool":         {func(m *machine) { m.mlx5(); m.stats = nil }, nil, "pauses_sent absent nil", Unknown, "pauses_received, pauses_sent"},
		"a long cache":       {func(m *machine) { m.mlx5(); m.write(hwDir+"lifespan", 9980) }, values{"hw_counters/np_cnp_sent": 1050}, "cnps_sent measured 5", Congested, ""},
		"going down":         {mlx5, values{"./state": "1: DOWN", "link_down_events_phy": 1001}, "link_downs measured 0.5", Down, "carrier"},
		"no subnet manager":  {infiniBand, values{"./state": "2: INIT"}, "link_downs measured 0", Down, "subnet manager"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			c.nic(m)
			m.changes(c.changes)
			p := m.port()
			got := counter(p, strings.Fields(c.want)[0])
			if fmt.Sprint(got.Name, " ", got.State, " ", show(got.PerSecond)) != c.want || p.Verdict != c.verdict || !strings.Contains(strings.Join(p.Reasons, " "), c.says) {
				t.Errorf("%s %s, %s: %q", got.State, show(got.PerSecond), p.Verdict, p.Reasons)
			}
		})
	}
}

func TestA32BitCounterGainsWhatWasAdded(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := hw32("x")
		start, added := math.MaxUint32-rapid.Uint32().Draw(t, "room"), rapid.Uint32Max(1<<30-1).Draw(t, "added")
		var c Counter
		c.measure(map[string]value{"x": {source: &s, n: uint64(start)}}, map[string]value{"x": {source: &s, n: uint64(start + added)}}, 1, false)
		if show(c.Increase) != fmt.Sprint(added) {
			t.Fatal(c.State, show(c.Increase))
		}
	})
}

// Whatever else is taken away or garbled, a port is not healthy without any one of these.
func TestHealthNeedsItsEvidence(t *testing.T) {
	m := newMachine(t)
	m.mlx5()
	sent := 1000
	m.meanwhile = func() { sent++; m.write(port+"counters/port_xmit_packets", sent) }
	needed := []string{hwDir + "out_of_sequence", hwDir + "packet_seq_err", port + "state", port + "link_layer", "rx_prio3_pause", "tx_prio3_pause", "dcb"}
	spare := []string{hwDir + "np_cnp_sent", hwDir + "lifespan", port + "rate", port + "phys_state", port + "gids/1", "class/net/eth0/mtu", "rx_crc_errors_phy"}
	dcbs, stats := m.dcbs, m.stats["eth0"]
	rapid.Check(t, func(t *rapid.T) {
		m.dcbs, m.stats["eth0"] = dcbs, maps.Clone(stats)
		gone := rapid.SliceOfNDistinct(rapid.SampledFrom(slices.Concat(spare, needed)), 0, 3, rapid.ID).Draw(t, "gone")
		for _, name := range gone {
			if name == "dcb" {
				m.dcbs = nil
			} else if delete(m.stats["eth0"], name); strings.Contains(name, "/") {
				defer m.write(name, text(m.sysfs, name))
				m.remove(name)
			}
		}
		want := Healthy
		if slices.ContainsFunc(gone, func(name string) bool { return slices.Contains(needed, name) }) {
			want = Unknown
		}
		if p := m.port(); p.Verdict != want {
			t.Fatal(p.Verdict, p.Reasons)
		}
	})
}
