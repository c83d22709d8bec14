//go:build e2e

// Package health checks roce status, and doctor's findings on flow control, against a real kernel.
package health

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/rdma/roce/health"
	"github.com/peerlane/peerlane/tests/promises"
	"github.com/peerlane/peerlane/tests/rigtest"
)

// read calls the library, which spares the emulated machine a process.
func read(t *testing.T, device string, class int, interval time.Duration) health.Port {
	t.Helper()
	ports, err := health.Read(t.Context(), health.Options{Devices: []string{device}, TrafficClass: class, Interval: interval})
	if err != nil || len(ports) != 1 {
		t.Fatal(ports, err)
	}
	return ports[0]
}

// asOutsider runs a command as a user without privileges.
func asOutsider(t *testing.T, command ...string) string {
	t.Helper()
	return rigtest.Run(t, "setpriv", append([]string{"--reuid", "outsider", "--regid", "outsider", "--init-groups"}, command...)...)
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatal(err, text)
	}
	return value
}

func encode(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

func counter(p health.Port, name string) health.Counter {
	return p.Counters[slices.IndexFunc(p.Counters, func(c health.Counter) bool { return c.Name == name })]
}

// await repeats a reading until it meets a condition.
func await(t *testing.T, device string, class int, done func(health.Port) bool) health.Port {
	t.Helper()
	for start := time.Now(); ; {
		if p := read(t, device, class, 200*time.Millisecond); done(p) {
			return p
		} else if time.Since(start) > 2*time.Minute {
			t.Fatal(encode(p))
		}
	}
}

// transfer keeps writing to a peer until the test ends, but not while the lock is held.
func transfer(t *testing.T, m *peerlane.Manager, stream net.Conn, device string) (pause *sync.Mutex) {
	pause = new(sync.Mutex)
	conn := promises.Must(m.Connect(t.Context(), stream, &peerlane.ConnOptions{GPU: -1, NIC: device, MTU: 1024, QueuePairs: 1}))
	region := promises.Must(conn.Register(t.Context(), promises.Must(m.AllocHost(rangeSize)), nil))
	var sender sync.WaitGroup
	t.Cleanup(sender.Wait)
	sender.Go(func() {
		for sent := 0; ; sent++ {
			pause.Lock()
			_, err := conn.SendRange(t.Context(), peerlane.Range{Region: region, Length: rangeSize})
			if pause.Unlock(); err != nil {
				t.Logf("after %d ranges: %v", sent, err)
				return
			}
			time.Sleep(10 * time.Millisecond)
		}
	})
	return pause
}

const rangeSize = 64 << 10

// absorb is the peer of transfer, and returns when that ends.
func absorb(m *peerlane.Manager, stream net.Conn, device string) {
	ctx := context.Background()
	conn := promises.Must(m.Connect(ctx, stream, &peerlane.ConnOptions{GPU: -1, NIC: device}))
	region, err := conn.Register(ctx, promises.Must(m.AllocHost(rangeSize)), nil)
	for err == nil {
		_, err = conn.ReceiveRange(ctx, peerlane.Range{Region: region, Length: rangeSize})
	}
}

func TestRoceStatusOfSoftRoCEWithoutRootOrLibibverbs(t *testing.T) {
	rigtest.Need(t, "roce")
	broken := rigtest.Dirs(t)[0]
	if err := os.WriteFile(broken+"/libibverbs.so.1", nil, 0o644); err != nil {
		t.Fatal(err)
	}
	output := asOutsider(t, "env", "LD_LIBRARY_PATH="+broken, "peerlane", "roce", "status", "--json", "--interval", "1ms")
	ports := decode[struct{ Ports []health.Port }](t, output).Ports
	if len(ports) != 1 || ports[0].Verdict != health.Unknown || ports[0].Lossless != nil || ports[0].MTU != nil ||
		encode(ports[0].Links) != `[{"name":"roce0","mtu":9000,"pfc":null,"pause":null,"trust":"unknown","dscp":null,"ets":null,"dcbx":"unknown","problem":"its driver shows no DCB"}]` {
		t.Fatal(output)
	}

	// iproute2 gets the counters by another way, through netlink.
	kernel := decode[[]map[string]any](t, rigtest.Run(t, "rdma", "-j", "statistic", "show", "link", rigtest.RDMADevice+"/1"))[0]
	present := map[string]string{
		"packets_sent": "sent_pkts", "packets_received": "rcvd_pkts", "out_of_sequence": "out_of_seq_request", "sequence_naks": "rcvd_seq_err",
		"retransmissions": "completer_retry_err", "no_receive_posted": "send_rnr_err", "link_downs": "link_downed",
	}
	// Linux 7 gives Soft-RoCE InfiniBand's own counters too, in which data is counted in words.
	for name, file := range map[string]string{
		"bytes_sent": "port_xmit_data", "bytes_received": "port_rcv_data", "send_discards": "port_xmit_discards", "receive_errors": "port_rcv_errors",
	} {
		if text, err := os.ReadFile("/sys/class/infiniband/" + rigtest.RDMADevice + "/ports/1/counters/" + file); err == nil {
			total := decode[float64](t, string(text))
			if strings.HasSuffix(file, "_data") {
				total *= 4
			}
			present[name], kernel[file] = file, total
		}
	}
	for _, c := range ports[0].Counters {
		if name, ok := present[c.Name]; ok && (c.State != "measured" || float64(*c.Total) != kernel[name]) ||
			!ok && (c.State != "absent" || c.Total != nil || c.PerSecond != nil) {
			t.Error(encode(c), kernel)
		}
	}

	// This process has libibverbs, and so does not take the GIDs from files.
	p := read(t, rigtest.Link, 0, 0)
	if !slices.Equal(p.GIDs, ports[0].GIDs) || encode(p.MTU) != "4096" || !strings.Contains(encode(p.GIDs), rigtest.Address) {
		t.Error(encode(p), output)
	}
}

// firstClass returns the traffic class of the next RoCE packet that arrives.
func firstClass(t *testing.T) byte {
	raw := promises.Must(net.ListenIP("ip4:udp", &net.IPAddr{IP: net.ParseIP(rigtest.Address)}))
	defer raw.Close()
	raw.SetDeadline(time.Now().Add(time.Minute))
	for packet := make([]byte, 24); ; {
		if _, _, _, _, err := raw.ReadMsgIP(packet, nil); err != nil {
			t.Fatal(err)
		} else if binary.BigEndian.Uint16(packet[22:]) == 4791 {
			return packet[1]
		}
	}
}

func TestPairStatusSeesInjectedLoss(t *testing.T) {
	rigtest.Need(t, "pair")
	const device, peer = rigtest.RDMADevice, "HEALTH_TEST_PEER"
	t.Setenv("PEERLANE_TRAFFIC_CLASS", "106")
	m := promises.NewManager(t, peerlane.PolicyAuto)
	if address := os.Getenv(peer); address != "" {
		absorb(m, promises.Must(net.Dial("tcp", address)), device)
		return
	}
	listener := promises.Must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.ParseIP(rigtest.Address)}))
	defer listener.Close()
	listener.SetDeadline(time.Now().Add(2 * time.Minute))
	t.Setenv(peer, listener.Addr().String())
	rigtest.StartOther(t, promises.Must(os.Executable()), "-test.run=^"+t.Name()+"$")
	pause := transfer(t, m, promises.Must(listener.Accept()), device)
	if class := firstClass(t); class != 106 {
		t.Errorf("the peer's packets have traffic class %d", class)
	}

	rate := func(p health.Port, name string) float64 { return *counter(p, name).PerSecond }
	await(t, device, 0, func(p health.Port) bool {
		return rate(p, "packets_sent") > 0 && rate(p, "sequence_naks") == 0 && p.Verdict == health.Unknown
	})
	dropped := func() func() int {
		pause.Lock()
		defer pause.Unlock()
		return rigtest.LosePackets(t, 3)
	}()
	p := await(t, device, 0, func(p health.Port) bool { return rate(p, "sequence_naks") > 0 && rate(p, "retransmissions") > 0 })
	if p.Verdict != health.Dropping || !strings.Contains(p.Reasons[0], "sequence_naks rose") || dropped() == 0 {
		t.Error(encode(p))
	}
	t.Log(p.Reasons)
}
