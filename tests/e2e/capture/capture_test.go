//go:build e2e

// Package capture judges `peerlane roce decode` on what Soft-RoCE puts on the link of a pair.
package capture

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/peerlane/peerlane/tests/rigtest"
	"github.com/peerlane/peerlane/tests/roce/tshark"
)

const address6, otherAddress6 = "2001:db8::1", "2001:db8::2"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// account is what testdata/traffic.c says that it did.
type account struct {
	// messages each read "QP operation bytes outcome".
	messages []string
	// sourceQP maps the responder's numbers to the requester's.
	sourceQP map[string]string
}

func play(t *testing.T) (a account) {
	program := must(filepath.Abs("../../../build/roce-traffic"))
	addresses := func(verb string) {
		other := rigtest.StartOther(t, "ip", "address", verb, otherAddress6+"/64", "dev", rigtest.Link, "nodad")
		rigtest.Run(t, "ip", "address", verb, address6+"/64", "dev", rigtest.Link, "nodad")
		other.Output()
	}
	addresses("add")
	defer addresses("del")

	requester := exec.CommandContext(t.Context(), program, rigtest.Address, address6, rigtest.OtherAddress, otherAddress6)
	requester.Stderr = os.Stderr
	orders, lines := must(requester.StdinPipe()), bufio.NewScanner(must(requester.StdoutPipe()))
	if err := requester.Start(); err != nil || !lines.Scan() {
		t.Fatal("the requester did not start: ", err)
	}
	ours := lines.Text()
	responder := rigtest.StartOther(t, program, rigtest.OtherAddress, otherAddress6, rigtest.Address, address6, ours)
	defer responder.Kill()
	responder.Await("ready")
	theirs, _, _ := strings.Cut(responder.Stdout(), "\n")
	a.sourceQP = map[string]string{}
	for i, qp := range strings.Fields(theirs)[2:] {
		a.sourceQP[qp] = strings.Fields(ours)[2+i]
	}

	fmt.Fprintln(orders, theirs)
	for lines.Scan() {
		if message, ok := strings.CutPrefix(lines.Text(), "message "); ok {
			a.messages = append(a.messages, message)
		} else {
			rigtest.LosePackets(t, 3)
			fmt.Fprintln(orders)
		}
	}
	if err := requester.Wait(); err != nil {
		t.Fatal("the requester: ", err)
	}
	return a
}

func decode(t *testing.T, pcap []byte, result any, flags ...string) {
	path := filepath.Join(t.TempDir(), "link.pcap")
	if err := os.WriteFile(path, pcap, 0o644); err != nil {
		t.Fatal(err)
	}
	if err := json.Unmarshal([]byte(rigtest.Run(t, "peerlane", slices.Concat([]string{"roce", "decode", "--json"}, flags, []string{path})...)), result); err != nil {
		t.Fatal(err)
	}
}

func TestPairCapture(t *testing.T) {
	var sent account
	pcap, fields := rigtest.CaptureLink(t, func() { sent = play(t) })
	var got tshark.Decoded
	decode(t, pcap, &got)
	t.Logf("%d frames, %d messages; %+v", got.Summary.Frames, len(sent.messages), got.Summary.Sums)

	t.Run("tshark agrees", func(t *testing.T) {
		if err := tshark.Compare(&got, fields); err != nil {
			t.Error(err)
		}
		seen := map[string]bool{}
		for _, p := range got.Packets {
			seen[fmt.Sprint(p.Opcode, strings.Contains(p.Source, ":"))] = true
		}
		// RC's 21 without those that invalidate, UC's 12 and UD's 2.
		if len(seen) != 2*(21+12+2) {
			t.Errorf("opcodes, and whether over IPv6: %v", seen)
		}
	})
	t.Run("every ICRC verifies", func(t *testing.T) {
		for _, p := range got.Packets {
			if p.ICRCOK == nil || !*p.ICRCOK {
				t.Fatalf("%+v", p)
			}
		}
	})
	t.Run("a flipped bit does not", func(t *testing.T) {
		var flipped struct {
			Summary struct {
				Packets int64
				BadICRC int64 `json:"bad_icrc"`
			}
		}
		decode(t, flipBits(pcap, got.Packets), &flipped, "--summary")
		if s := flipped.Summary; s.BadICRC != s.Packets || s.Packets != got.Summary.Packets {
			t.Errorf("%+v, of %d packets", s, got.Summary.Packets)
		}
	})
	t.Run("the story is the sender's", func(t *testing.T) { checkStory(t, &got, sent) })
}

// flipBits changes one bit of each packet, from the PSN to the ICRC.
func flipBits(pcap []byte, packets []tshark.Packet) []byte {
	const fileHeader, recordHeader = 24, 16
	pcap = slices.Clone(pcap)
	for frame, rest := uint64(1), pcap[fileHeader:]; len(packets) > 0; frame++ {
		end := recordHeader + int(binary.LittleEndian.Uint32(rest[8:]))
		if p := packets[0]; p.Frame == frame {
			psn := recordHeader + 14 + 20 + 8 + 9
			if strings.Contains(p.Source, ":") {
				psn += 20
			}
			rest[psn+int(frame*7919)%(end-psn)] ^= 1 << (frame % 8)
			packets = packets[1:]
		}
		rest = rest[end:]
	}
	return pcap
}

func checkStory(t *testing.T, got *tshark.Decoded, sent account) {
	surplus := map[string]int{}
	for _, m := range sent.messages {
		surplus[m]--
	}
	for _, x := range got.Transfers {
		surplus[fmt.Sprint(x.QP, " ", x.Operation, " ", x.Bytes, " ", x.Outcome)]++
		if x.Missing != 0 || x.Outcome == "refused" && x.Refusal != "access-error" || x.Outcome == "unacknowledged" && x.NAKs == 0 {
			t.Errorf("%+v", x)
		}
	}
	for m, n := range surplus {
		if n != 0 {
			t.Errorf("%q is told %+d times too often", m, n)
		}
	}

	var lossNAKs int
	for _, p := range got.Packets {
		if p.AETH != nil && p.AETH.Syndrome == 0x60 {
			lossNAKs++
		}
	}
	// A responder sends one such NAK for a gap, and may send another if the gap's packet is lost again.
	if s := got.Summary; lossNAKs == 0 || s.Gaps == 0 || s.Retransmitted < s.Missing {
		t.Errorf("%d NAKs for a loss; %+v", lossNAKs, s.Sums)
	}
	for _, qp := range got.Summary.QueuePairs {
		if qp.Source != rigtest.Address && qp.Source != address6 {
			continue
		}
		if qp.Transport == "UC" && (qp.Missing != 0 || qp.SourceQP != nil) {
			t.Errorf("UC, which lost nothing: %+v", qp)
		} else if want := sent.sourceQP[fmt.Sprint(qp.QP)]; qp.Transport != "UC" && (qp.SourceQP == nil || fmt.Sprint(*qp.SourceQP) != want) {
			t.Errorf("%+v does not come from %s", qp, want)
		}
	}
}
