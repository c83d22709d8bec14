//go:build e2e

package send

import (
	"context"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/bench"
	"github.com/peerlane/peerlane/tests/rigtest"
)

func TestPairBenchFollowsItsFlags(t *testing.T) {
	onPair(t)
	server, address := listen(t, "bench", "rdma", "--json")
	before := sentBytes()
	r := wantReport[bench.RDMAResult](t, start(t, "bench", "rdma", "--json", "--host", "-s", "8k", "-q", "3", "-t", "4", "-D", "0.3", "-x", "1", "-m", "2048", "--tclass", "104", address))
	served := wantReport[bench.RDMAResult](t, server)
	if r.Op != "write" || r.Size != 8192 || r.QueuePairs != 3 || r.Depth != 4 || r.Path.GIDIndex != 1 || served.Path.MTU != 2048 || r.Seconds < 0.3 {
		t.Errorf("%+v", r)
	}
	if onWire := int64(sentBytes() - before); r.Routes.Host != r.Bytes || served.Routes.Direct != r.Bytes || r.Bytes == 0 || onWire < r.Bytes {
		t.Errorf("%d bytes on the wire for %+v, served as %+v", onWire, r, served)
	}
}

// runBench runs both ends in this process.
func runBench(t *testing.T, m *peerlane.Manager, client, server bench.RDMAOptions) (r *bench.RDMAResult, clientErr, serverErr error) {
	socket := must(net.Listen("tcp", rigtest.Address+":0"))
	defer socket.Close()
	served := make(chan error)
	go func() {
		_, err := bench.ServeRDMA(t.Context(), m, func(context.Context) (net.Conn, error) { return socket.Accept() }, server)
		served <- err
	}()
	r, err := bench.RunRDMA(t.Context(), m, func(context.Context) (net.Conn, error) { return net.Dial("tcp", socket.Addr().String()) }, client)
	return r, err, <-served
}

func TestRoceBench(t *testing.T) {
	rigtest.Need(t, "roce")
	direct := must(peerlane.New(&peerlane.Options{TryUnlisted: true}))
	defer direct.Close()
	staged := must(peerlane.New(&peerlane.Options{Policy: peerlane.PolicyStaged}))
	defer staged.Close()
	for _, c := range []struct {
		op    string
		m     *peerlane.Manager
		means peerlane.Means
	}{{"write", direct, "window"}, {"read", direct, "window"}, {"send", direct, "window"}, {"send", staged, "staged"}} {
		for _, latency := range []bool{false, true} {
			t.Run(fmt.Sprint(c.op, " ", c.means, " latency ", latency), func(t *testing.T) {
				o := bench.RDMAOptions{Op: c.op, Latency: latency, Size: 256, Duration: 300 * time.Millisecond}
				r, err, serverErr := runBench(t, c.m, o, bench.RDMAOptions{})
				if err != nil || serverErr != nil {
					t.Fatal(err, serverErr)
				}
				t.Logf("%d messages, %d allocations", r.Messages, r.Allocations)
				if r.Registration != c.means || r.Routes.Total() != 256*r.Messages || (r.Latency != nil) != latency {
					t.Fatalf("%+v", r)
				}
				if latency {
					parts := map[bool]float64{false: 2, true: 1}[c.op == "read"]
					if sum := parts * r.Latency.Mean * float64(r.Messages); sum < 0.299 || sum > r.Seconds || r.Halved != (parts == 2) {
						t.Errorf("%d round trips add up to %g s, in %g s", r.Messages, sum, r.Seconds)
					}
				}
				// The allowance is for the signs of life, and for the runtime's threads.
				if r.Allocations > 100+uint64(r.Messages)/20 {
					t.Errorf("%d allocations for %d messages", r.Allocations, r.Messages)
				}
			})
		}
	}
	for why, ends := range map[string][2]bench.RDMAOptions{
		"the server's limit is 4096": {{Size: 4097}, {MaxSize: 4096}},
		"sends work by every route":  {{Op: "read"}, {}},
	} {
		_, err, serverErr := runBench(t, staged, ends[0], ends[1])
		if !strings.Contains(fmt.Sprint(err), why) || !strings.Contains(fmt.Sprint(serverErr), why) {
			t.Errorf("want %q at both ends: %v; %v", why, err, serverErr)
		}
	}
}
