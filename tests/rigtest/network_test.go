//go:build e2e

package rigtest_test

import (
	"crypto/rand"
	"crypto/sha256"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/tests/rigtest"
)

func checkPort(t *testing.T, devinfo string) {
	t.Helper()
	for _, want := range []string{rigtest.RDMADevice, "PORT_ACTIVE", "active_mtu: 4096"} {
		if !strings.Contains(strings.Join(strings.Fields(devinfo), " "), want) {
			t.Errorf("ibv_devinfo does not say %q:\n%s", want, devinfo)
		}
	}
}

func TestRoceMachine(t *testing.T) {
	rigtest.Need(t, "roce")
	checkPort(t, rigtest.Run(t, "ibv_devinfo"))
}

func TestPairMachine(t *testing.T) {
	rigtest.Need(t, "pair")
	// This test runs again on the second guest, only to write to that guest's GPU.
	const variable, offset = "PEERLANE_TEST_MARK", 255 << 20
	if mark := os.Getenv(variable); mark != "" {
		f := must(os.OpenFile(devices("gpu")[0]+"/resource2_wc", os.O_RDWR, 0))
		copy(must(unix.Mmap(int(f.Fd()), offset, 4096, unix.PROT_WRITE, unix.MAP_SHARED)), mark)
		return
	}
	mark := rand.Text()
	rigtest.RunOther(t, "env", variable+"="+mark, must(os.Executable()), "-test.run=^TestPairMachine$")
	extents := []rigtest.Extent{{Offset: offset, Length: int64(len(mark))}}
	if string(rigtest.ReadOtherGPU(t, extents)) != mark || rigtest.HashOtherGPU(t, extents) != sha256.Sum256([]byte(mark)) || string(rigtest.ReadGPU(t, extents)) == mark {
		t.Error("the mark is not in the second guest's GPU alone")
	}
	checkPort(t, rigtest.RunOther(t, "ibv_devinfo"))

	// Nothing listens on the second guest, so a refusal is an answer.
	answers := func(within time.Duration) bool {
		_, err := net.DialTimeout("tcp", rigtest.OtherAddress+":9", within)
		return err != nil && strings.Contains(err.Error(), "refused")
	}
	if !answers(time.Minute) {
		t.Error("the second guest does not answer")
	}
	t.Run("loss", func(t *testing.T) {
		dropped := rigtest.LosePackets(t, 100)
		if answers(200*time.Millisecond) || dropped() == 0 {
			t.Error("a packet got through")
		}
	})

	restore := rigtest.LinkDown(t)
	p := rigtest.StartOther(t, "sh", "-c", "echo out; echo err >&2; sleep 1000")
	p.Await("err")
	p.Kill()
	if p.Wait() != 137 || p.Stdout() != "out\n" || p.Stderr() != "err\n" || answers(time.Second) {
		t.Errorf("with the link down: status %d, output %q and %q", p.Wait(), p.Stdout(), p.Stderr())
	}
	if restore(); !answers(time.Minute) {
		t.Error("the link did not come back")
	}
}

// A packet that the interface holds keeps its queue pair alive, and the kernel warns
// once it has waited 50 s to destroy one.
func TestPairLinkDownHoldsNoPackets(t *testing.T) {
	rigtest.Need(t, "pair")
	sent := func() int {
		return must(strconv.Atoi(strings.TrimSpace(string(must(os.ReadFile("/sys/class/net/" + rigtest.Link + "/statistics/tx_packets"))))))
	}
	args := []string{"--connection=UC", "--gid-index=1", "--duration=600"}
	server := rigtest.StartOther(t, "ib_write_bw", args...)
	defer server.Kill()
	before, began := sent(), time.Now()
	// It tries again until the server listens.
	client := exec.Command("sh", append([]string{"-c", `until ib_write_bw "$@"; do sleep 0.2; done`, "sh", rigtest.OtherAddress}, args...)...)
	client.SysProcAttr, client.Stdout = &unix.SysProcAttr{Setpgid: true}, io.Discard
	if err := client.Start(); err != nil {
		t.Fatal(err)
	}
	defer client.Wait()
	defer unix.Kill(-client.Process.Pid, unix.SIGKILL)
	for ; sent() < before+500; time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			t.Fatal("nothing is being sent")
		}
	}
	// While the second guest takes no packets, they back up to this one's interface.
	rigtest.RunOther(t, "ip", "link", "set", rigtest.Link, "down")
	for last := 0; last != sent(); time.Sleep(300 * time.Millisecond) {
		last = sent()
	}
	rigtest.LinkDown(t)
	rigtest.RunOther(t, "ip", "link", "set", rigtest.Link, "up")
	unix.Kill(-client.Process.Pid, unix.SIGKILL)
	for began = time.Now(); strings.Contains(rigtest.Run(t, "rdma", "resource", "show", "pd"), "ib_write_bw"); time.Sleep(100 * time.Millisecond) {
		if time.Since(began) > 30*time.Second {
			t.Fatal("the sender's queue pair cannot be destroyed")
		}
	}
}
