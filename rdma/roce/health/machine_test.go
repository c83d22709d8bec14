package health

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/internal/sys"
	"github.com/peerlane/peerlane/rdma"
)

// A machine is a made-up host. Its first port is port 1 of the device "dev", on the interface eth0.
type machine struct {
	host
	t       *testing.T
	clock   time.Time
	options Options
	// meanwhile runs between the two readings.
	meanwhile func()

	dcbs     map[string]*sys.DCB
	pauses   map[string]sys.Pause
	stats    map[string]map[string]uint64
	vlans    map[string]map[int]int
	statsErr error
}

const (
	device = "class/infiniband/dev/"
	port   = device + "ports/1/"
	hwDir  = port + "hw_counters/"
)

func newMachine(t *testing.T) *machine {
	m := &machine{
		t: t, options: Options{Interval: 2 * time.Second, TrafficClass: 106}, meanwhile: func() {},
		dcbs: map[string]*sys.DCB{}, pauses: map[string]sys.Pause{}, stats: map[string]map[string]uint64{}, vlans: map[string]map[int]int{},
	}
	supported := func(ok bool) error { return map[bool]error{false: unix.EOPNOTSUPP}[ok] }
	m.host = host{
		sysfs: t.TempDir(),
		verbs: func() ([]rdma.Device, error) { return nil, rdma.ErrNoNIC },
		dcb: func(name string) (sys.DCB, error) {
			if m.dcbs[name] == nil {
				return sys.DCB{}, unix.EOPNOTSUPP
			}
			return *m.dcbs[name], nil
		},
		egress: func(name string) (map[int]int, error) { return m.vlans[name], nil },
		pause: func(name string) (sys.Pause, error) {
			pause, ok := m.pauses[name]
			return pause, supported(ok)
		},
		statistics: func(name string) (map[string]uint64, error) {
			if m.statsErr != nil {
				return nil, m.statsErr
			}
			return m.stats[name], supported(m.stats[name] != nil)
		},
		now: func() time.Time { return m.clock },
		sleep: func(_ context.Context, d time.Duration) error {
			m.clock = m.clock.Add(d)
			m.meanwhile()
			return nil
		},
	}
	return m
}

func (m *machine) must(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatal(err)
	}
}

func (m *machine) write(name string, content any) {
	name = filepath.Join(m.sysfs, name)
	m.must(os.MkdirAll(filepath.Dir(name), 0o755))
	m.must(os.WriteFile(name, fmt.Appendln(nil, content), 0o644))
}

func (m *machine) remove(name string) { m.must(os.RemoveAll(filepath.Join(m.sysfs, name))) }

// spoil makes a file fail when it is read.
func (m *machine) spoil(name string) {
	m.remove(name)
	m.write(name+"/x", "")
}

func (m *machine) files(dir, names string) {
	for name := range strings.FieldsSeq(names) {
		m.write(dir+name, 1000)
	}
}

func (m *machine) gid(index int, address, kind, link string) {
	m.write(fmt.Sprint(port, "gids/", index), address)
	m.write(fmt.Sprint(port, "gid_attrs/types/", index), kind)
	m.write(fmt.Sprint(port, "gid_attrs/ndevs/", index), link)
}

const (
	linkLocal = "fe80:0000:0000:0000:0200:00ff:fe00:0001"
	routed    = "0000:0000:0000:0000:0000:ffff:c000:0201"
)

func (m *machine) base(layer, driver string) {
	m.write(device+"node_type", "1: CA")
	m.write(device+"device/net/eth0/dev_port", 0)
	m.must(os.Symlink("../../drivers/"+driver, filepath.Join(m.sysfs, device, "device/driver")))
	for name, content := range map[string]string{"link_layer": layer, "state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "100 Gb/sec (4X EDR)"} {
		m.write(port+name, content)
	}
}

// ethernet adds an interface that sends DSCP 26 with priority 3, under PFC.
func (m *machine) ethernet(name, statistics string) {
	m.write("class/net/"+name+"/mtu", 4200)
	m.write("class/net/"+name+"/device/vendor", "")
	m.dcbs[name] = &sys.DCB{PFC: &sys.PFC{PfcEn: 1 << 3}, Apps: []sys.App{dscp(26, 3)}}
	m.pauses[name], m.stats[name] = sys.Pause{}, map[string]uint64{}
	for statistic := range strings.FieldsSeq(statistics) {
		m.stats[name][statistic] = 1000
	}
}

func dscp(value uint16, priority uint8) sys.App {
	return sys.App{Selector: sys.AppDSCP, Protocol: value, Priority: priority}
}

func (m *machine) roce(driver, counters, statistics string) {
	m.base("Ethernet", driver)
	m.gid(0, linkLocal, "IB/RoCE v1", "eth0")
	m.gid(1, linkLocal, "RoCE v2", "eth0")
	m.write(port+"gids/2", "0000:0000:0000:0000:0000:0000:0000:0000")
	m.gid(10, routed, "RoCE v2", "eth0")
	m.files(hwDir, counters)
	m.write(hwDir+"lifespan", 10)
	m.ethernet("eth0", statistics)
}

const (
	standardCounters = "port_xmit_data port_rcv_data port_xmit_packets port_rcv_packets port_xmit_discards port_rcv_errors port_xmit_wait"
	mlx5Statistics   = `rx_prio0_discards rx_prio3_discards rx_prio5_discards rx_prio3_pause tx_prio3_pause rx_prio3_pause_duration tx_prio3_pause_duration
		tx_pause_storm_warning_events tx_pause_storm_error_events rx_crc_errors_phy link_down_events_phy outbound_pci_stalled_wr_events`
)

func (m *machine) mlx5() {
	m.roce("mlx5_core", `out_of_sequence packet_seq_err implied_nak_seq_err local_ack_timeout_err roce_adp_retrans out_of_buffer
		np_ecn_marked_roce_packets np_cnp_sent rp_cnp_handled`, mlx5Statistics)
	m.files(port+"counters/", standardCounters)
}

func (m *machine) bnxt() {
	m.roce("bnxt_en", `tx_bytes rx_bytes tx_pkts rx_pkts oos_drop_count seq_err_naks_rcvd missing_resp to_retransmits rx_out_of_buffer
		rx_roce_discards tx_roce_discards rx_ecn_marked_pkts tx_cnp_pkts rx_cnp_pkts`,
		`rx_pause_frames tx_pause_frames rx_pfc_ena_frames_pri0 rx_pfc_ena_frames_pri3 tx_pfc_ena_frames_pri3
		pfc_pri3_rx_duration_us pfc_pri3_tx_duration_us rx_fcs_err_frames`)
}

func (m *machine) irdma() {
	m.roce("ice", `ip4OutOctets ip6OutOctets ip4InOctets ip6InOctets ip4OutPkts ip6OutPkts ip4InPkts ip6InPkts ip4InDiscards ip6InDiscards
		RxECNMrkd cnpSent cnpHandled`, "link_xoff_rx.nic link_xoff_tx.nic rx_priority_3_xoff.nic tx_priority_3_xoff.nic rx_crc_errors.nic")
}

func (m *machine) infiniBand() {
	m.base("InfiniBand", "mlx5_core")
	m.write(port+"lid", "0x1a")
	m.write(port+"gids/0", linkLocal)
	m.write(port+"gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000")
	m.files(port+"counters/", standardCounters)
	m.write(port+"counters/link_downed", 2)
}

// stack puts the routed address on the first of some interfaces, each of which lies on the next.
func (m *machine) stack(names ...string) {
	m.gid(10, routed, "RoCE v2", names[0])
	for i, lower := range names[1:] {
		m.write("class/net/"+names[i]+"/lower_"+lower, "")
	}
}

func (m *machine) all() []Port {
	m.t.Helper()
	ports, err := m.read(m.t.Context(), m.options)
	m.must(err)
	return ports
}

func (m *machine) port() Port { return m.all()[0] }

func counter(p Port, name string) Counter {
	return p.Counters[slices.IndexFunc(p.Counters, func(c Counter) bool { return c.Name == name })]
}

// show writes what a pointer points to.
func show[T any](value *T) string {
	if value == nil {
		return "nil"
	}
	return fmt.Sprint(*value)
}
