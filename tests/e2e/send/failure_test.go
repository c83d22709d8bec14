//go:build e2e

package send

import (
	"context"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/peer"
	"github.com/peerlane/peerlane/tests/rigtest"
)

const (
	timeout = "--timeout=4"
	// inTime is that timeout, and ample time for an emulated machine to clean up.
	inTime = 20 * time.Second
)

func TestPairStrangersDoNotStopTheRightSender(t *testing.T) {
	onPair(t)
	receiver, address := listen(t, "recv", timeout)
	silent, garbled := must(net.Dial("tcp", address)), must(net.Dial("tcp", address))
	defer silent.Close()
	defer garbled.Close()
	began := time.Now()
	io.WriteString(garbled, "GET / HTTP/1.1\r\n\r\n")
	receiver.Await("refused " + garbled.LocalAddr().String() + ": garbled handshake")

	path, _ := sample(t, "empty", 0)
	t.Setenv("PEERLANE_TOKEN", "not "+token)
	wantFailure(t, start(t, "send", "--host", address, path), "wrong token")
	receiver.Await("wrong token")
	t.Setenv("PEERLANE_TOKEN", token)
	receiver.Await("refused " + silent.LocalAddr().String() + ": no handshake within 4s")
	if told, _ := io.ReadAll(silent); len(told) > 0 || time.Since(began) > inTime {
		t.Errorf("the silent client was told %q, after %v", told, time.Since(began))
	}
	if held := rigtest.RunOther(t, "rdma", "resource", "show", "mr"); held != "" {
		t.Errorf("regions before any sender has proved itself:\n%s", held)
	}

	sender := start(t, "send", "--host", address, path)
	if sender.Wait() != 0 || !strings.Contains(sender.Stdout(), "the receiver has all") || !strings.Contains(receiver.Output(), "received 0 B into GPU 0") {
		t.Errorf("%s%s%s", sender.Stdout(), sender.Stderr(), receiver.Stdout())
	}
}

func sentBytes() int {
	return must(strconv.Atoi(strings.TrimSpace(string(must(os.ReadFile("/sys/class/net/" + rigtest.Link + "/statistics/tx_bytes"))))))
}

func TestPairTransferCutShort(t *testing.T) {
	rigtest.Need(t, "pair")
	path, _ := sample(t, "long", 48<<20)
	const lost = "connection has ended"
	for name, cut := range map[string]func(*testing.T, *local, *rigtest.Process){
		"sender killed": func(t *testing.T, sender *local, receiver *rigtest.Process) {
			sender.Process.Kill()
			sender.Wait()
			wantFailure(t, receiver, lost)
		},
		"receiver killed": func(t *testing.T, sender *local, receiver *rigtest.Process) {
			receiver.Kill()
			wantFailure(t, sender, lost)
		},
		"link down": func(t *testing.T, sender *local, receiver *rigtest.Process) {
			rigtest.LinkDown(t)
			const silence = "has not answered for 4s"
			// Whichever notices first: the port, a request, the link's test or the stream.
			wantFailure(t, sender, "port 1 of rxe0 has gone down|the link is lost|a test of the link failed|"+silence)
			wantFailure(t, receiver, silence)
		},
	} {
		t.Run(name, func(t *testing.T) {
			onPair(t)
			const out = "/mnt/nvme/cut-short"
			receiver, address := listen(t, "recv", timeout, "--route", "p2p", "--save", out)
			before := sentBytes()
			sender := start(t, "send", timeout, "--route", "p2p", address, path)
			for began := time.Now(); sentBytes() < before+1<<20; time.Sleep(10 * time.Millisecond) {
				if receiver.Ended() || time.Since(began) > time.Minute {
					t.Fatalf("no data flows: status %d, %s%s", sender.Wait(), sender.Stderr(), receiver.Stderr())
				}
			}
			began := time.Now()
			cut(t, sender, receiver)
			if took := time.Since(began); took > inTime {
				t.Errorf("it took %v", took)
			}
			rigtest.RunOther(t, "test", "!", "-e", out)
		})
	}
}

func TestPairSizeAboveTheLimitIsRefused(t *testing.T) {
	onPair(t)
	pinsEver := func() string { return rigtest.RunOther(t, "cat", "/sys/module/nvidia/parameters/pins_ever") }
	before := pinsEver()
	receiver, address := listen(t, "recv", "--max-size", "4k")
	path, _ := sample(t, "large", 4097)
	const why = "refused 4097 bytes: the receiver's max size is 4096"
	wantFailure(t, start(t, "send", "--host", address, path), why)
	wantFailure(t, receiver, why)
	if pinsEver() != before {
		t.Error("the receiver pinned memory for it")
	}
}

// The test is the sender here, so it also holds the messages to their format.
func TestPairWrongHashFailsBothEnds(t *testing.T) {
	onPair(t)
	const out, why = "/mnt/nvme/changed", "the data changed on its way"
	receiver, address := listen(t, "recv", "--host", "--save", out)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	m := must(peerlane.New(nil))
	defer m.Close()
	meeting := peer.Meeting{Address: address, Token: must(peer.ParseToken(token)), Service: "send and recv", Timeout: time.Minute}
	conn := must(m.Connect(ctx, must(meeting.Dial(ctx)), &peerlane.ConnOptions{GPU: -1}))
	region := must(conn.Register(ctx, must(m.AllocHost(100)), nil))
	conn.Tell(ctx, []byte(`{"message": {"bytes": 100, "sha256": true}}`))
	must(conn.Hear(ctx))
	must(conn.SendRange(ctx, peerlane.Range{Region: region, Length: 100}))
	conn.Tell(ctx, []byte(`{"message": {"sha256": "00"}}`))
	if told := string(must(conn.Hear(ctx))); !strings.HasPrefix(told, `{"error":"`+why) {
		t.Errorf("the sender was told %s", told)
	}
	wantFailure(t, receiver, why)
	rigtest.RunOther(t, "test", "!", "-e", out)
}
