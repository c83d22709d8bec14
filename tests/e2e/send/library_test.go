//go:build e2e

package send

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/peer"
	"github.com/peerlane/peerlane/tests/rigtest"
)

// A Go program receives from the command, file after file, on one listener and one manager.
func TestRoceProgramReceivesFromTheCommand(t *testing.T) {
	rigtest.Need(t, "roce")
	t.Setenv("PEERLANE_TOKEN", token)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	m := must(peerlane.New(&peerlane.Options{TryUnlisted: true}))
	defer m.Close()
	listener := must(peer.Meeting{Address: "127.0.0.1:0", Token: must(peer.ParseToken(token))}.Listen(nil))
	defer listener.Close()
	path, data := sample(t, "weights", 3<<20+77)
	send := func() *local { return start(t, "send", "--json", "--host", "--sha256", listener.Addr().String(), path) }

	sender := send()
	const why = "the receiver's max size is 0"
	if _, _, err := peer.Receive(ctx, m, listener.Accept, peer.ReceiveOptions{MaxSize: new(int64(0))}); err == nil || !strings.Contains(err.Error(), why) {
		t.Errorf("a limit of 0: %v", err)
	}
	wantFailure(t, sender, why)

	sender = send()
	var stages []string
	buffer, r, err := peer.Receive(ctx, m, listener.Accept, peer.ReceiveOptions{
		Save: path + ".saved",
		Options: peer.Options{Progress: func(stage string, done, total int64) {
			if done == total {
				stages = append(stages, stage)
			}
		}},
	})
	if err != nil {
		t.Fatal(err)
	}
	defer buffer.Close()
	sum := fmt.Sprintf("%x", sha256.Sum256(data))
	if sent := wantReport[report](t, sender); sent.SHA256 != sum || *r.SHA256 != sum || buffer.GPU() != 0 || fmt.Sprint(stages) != "[recv hash save]" {
		t.Errorf("sent %+v, received %+v in the stages %v", sent, r, stages)
	}
	if !bytes.Equal(must(io.ReadAll(io.NewSectionReader(buffer, 0, r.Bytes))), data) || !bytes.Equal(must(os.ReadFile(r.Save.Path)), data) {
		t.Error("the buffer or the saved file differs")
	}
}

// The sender listens here, and its file shrinks while it waits.
func TestRoceFailedTransferLeavesTheManagerNothing(t *testing.T) {
	rigtest.Need(t, "roce")
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	m := must(peerlane.New(&peerlane.Options{TryUnlisted: true}))
	defer m.Close()
	meeting := peer.Meeting{Address: "127.0.0.1:0", Token: must(peer.ParseToken(token)), Timeout: time.Minute}
	listener := must(meeting.Listen(nil))
	defer listener.Close()
	meeting.Address = listener.Addr().String()
	path, _ := sample(t, "shrinking", 4<<20)

	fail := func() {
		if err := os.Truncate(path, 4<<20); err != nil {
			t.Fatal(err)
		}
		sent := make(chan error, 1)
		go func() {
			_, err := peer.Send(ctx, m, func(ctx context.Context) (net.Conn, error) {
				if err := os.Truncate(path, 4096); err != nil {
					return nil, err
				}
				return listener.Accept(ctx)
			}, path, peer.Options{})
			sent <- err
		}()
		buffer, _, err := peer.Receive(ctx, m, meeting.Dial, peer.ReceiveOptions{Save: path + ".saved"})
		for _, err := range []error{err, <-sent} {
			if err == nil || !strings.Contains(err.Error(), "shrank while it was read") || buffer != nil {
				t.Fatalf("got %v and the buffer %v", err, buffer)
			}
		}
	}
	pins := func() string { return string(must(os.ReadFile("/sys/module/nvidia/parameters/pins"))) }
	// The first round may leave the manager's pools.
	fail()
	before := pins()
	fail()
	if left := must(filepath.Glob(path + "*")); pins() != before || len(left) != 1 {
		t.Errorf("%s pins after %s; files %v", pins(), before, left)
	}
}
