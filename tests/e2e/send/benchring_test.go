//go:build e2e

package send

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/bench"
	"github.com/peerlane/peerlane/tests/rigtest"
)

func TestPairBenchRingTimesEveryReply(t *testing.T) {
	onPair(t)
	server, address := listen(t, "bench", "ring")
	r := wantReport[bench.RingResult](t, start(t, "bench", "ring", "--json", "--timeout", "60", "--rate", "200", "--size", "100", "--slots", "16", "-D", "0.5", address))
	var binned int64
	for _, bin := range r.Histogram {
		binned += bin.Count
	}
	const warmUp = 16
	n, l := r.Ring.Counts, r.Latency
	if r.Messages == 0 || r.Messages+r.Unsent != 100 || r.Unanswered != 0 || binned != r.Messages || n.Published != r.Messages+warmUp || n.Lost+n.Overrun != 0 {
		t.Errorf("%d in the histogram of %+v, with %+v", binned, r, n)
	}
	if r.Routes.Direct != 100*n.Published || r.Routes.Total() != r.Routes.Direct || r.Ring.Reliable || !(0 < l.P50 && l.P50 <= l.P9999 && l.P9999 <= l.Max) {
		t.Errorf("%+v", r)
	}
	if status := server.Wait(); status != 0 || !strings.Contains(server.Stdout(), "ring in GPU 0, direct") || !strings.Contains(server.Stdout(), "p99.99") {
		t.Errorf("the server's status is %d: %s%s", status, server.Stdout(), server.Stderr())
	}
}

// The ring is the test's own. It echoes each request's ID, but leaves some unanswered.
func TestRoceBenchRingByHand(t *testing.T) {
	rigtest.Need(t, "roce")
	m := must(peerlane.New(nil))
	defer m.Close()
	options := peerlane.RingOptions{Slots: 64, SlotSize: 128, ReplySize: 128, Spin: 1}
	buffer := must(m.AllocHost(options.RingSize()))
	ring := must(m.NewRing(t.Context(), buffer, netip.Addr{}, options))

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var stdout strings.Builder
	command := exec.CommandContext(ctx, "peerlane", "bench", "ring", "--by-hand", "--timeout", "60", "--rate", "50", "--slots", "64", "--slot-size", "128", "-D", "1")
	command.Stdout = &stdout
	stdin, stderr := must(command.StdinPipe()), bufio.NewReader(must(command.StderrPipe()))
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Log(must(stderr.ReadString('\n')))
	if err := ring.Connect(parse[peerlane.RingEndpoint](t, must(stderr.ReadString('\n')))); err != nil {
		t.Fatal(err)
	}
	json.NewEncoder(stdin).Encode(ring.Endpoint())
	go func() {
		defer stop()
		complaint, _ := stderr.ReadString(0)
		if err := command.Wait(); err != nil {
			t.Errorf("%v: %s", err, complaint)
		}
	}()

	var seen int
	for message := make([]peerlane.RingMessage, 1); ; seen++ {
		if _, err := ring.Wait(ctx, message); err != nil {
			break
		}
		request := must(peerlane.ParseRPCHeader(buffer.Bytes()[message[0].Offset:]))
		if request.Function != peerlane.RPCFunction("echo") || request.Length != 8 || message[0].Length != 32 {
			t.Errorf("%+v in %+v", request, message[0])
		}
		reply := peerlane.RPCHeader{Response: true, ID: request.ID}.Append(buffer.Bytes()[message[0].ReplyOffset:][:0])
		if seen == 16 || seen == 17 {
			reply = nil
		}
		if err := ring.Answer(message[0], int64(len(reply))); err != nil {
			t.Error(err)
		}
	}
	<-ctx.Done()
	if text := stdout.String(); !strings.HasPrefix(text, fmt.Sprint(seen-16, " messages of 32")) || !strings.Contains(text, "; 2 unanswered") || !strings.Contains(text, "100.0000%  █") {
		t.Errorf("after %d messages:\n%s", seen, text)
	}
	t.Log(stdout.String())
}
