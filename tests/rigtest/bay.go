package rigtest

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/tests/rig/wire"
)

// Bay is a drive of the machine faults, by its serial number: ext4, raid0, raid1, spare0 or spare1.
type Bay string

// Defect makes one Command ("read", "write" or "flush") fail with a media error, After so many
// have succeeded, if it touches one of the drive's byte Offsets or none is given.
type Defect = wire.Defect

// Await waits for a condition, and fails the test if it takes a minute.
func Await(t testing.TB, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatal("waited in vain for", what)
		}
	}
}

func readAttribute(path string) string {
	text, _ := os.ReadFile(path)
	return strings.TrimSpace(string(text))
}

func setAttribute(t testing.TB, path, value string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(value), 0); err != nil {
		t.Fatal(err)
	}
}

// Name returns the kernel's present name for the drive, or "" while it has none.
func (b Bay) Name() string {
	disks, _ := filepath.Glob("/sys/block/nvme*")
	for _, disk := range disks {
		if readAttribute(disk+"/device/serial") == string(b) {
			return filepath.Base(disk)
		}
	}
	return ""
}

// Throttle limits the drive's speed until the test ends. Zero lifts the limit, and lets through
// what was waiting.
func (b Bay) Throttle(t testing.TB, bytesPerSecond int) {
	t.Helper()
	// A drive that has been unplugged has no limit to lift.
	if _, err := wire.Ask(wire.Request{Op: wire.Throttle, Drive: string(b), BytesPerSecond: bytesPerSecond}); err != nil && bytesPerSecond > 0 {
		t.Fatal("rig: ", err)
	}
	if bytesPerSecond > 0 {
		t.Cleanup(func() { b.Throttle(t, 0) })
	}
}

// Damage gives the drive a defect, through QEMU's blkdebug, until [Bay.Repair] or the test's end.
// A failing flush stays for good, because QEMU flushes a drive before it changes its filter.
func (b Bay) Damage(t testing.TB, defect Defect) {
	t.Helper()
	ask(t, wire.Request{Op: wire.Damage, Drive: string(b), Defect: defect})
	if defect.Command != "flush" {
		t.Cleanup(func() { b.Repair(t) })
	}
}

// Repair takes the drive's defect away.
func (b Bay) Repair(t testing.TB) {
	t.Helper()
	ask(t, wire.Request{Op: wire.Repair, Drive: string(b)})
}

// keepController holds the drive open until the machine stops, where closing it after its removal
// would crash Linux, with or without peerlane. Before commit c11b7716d6c9, the last close frees an
// emulated drive's shadow doorbells, as if the IOMMU had never mapped them.
func (b Bay) keepController(t testing.TB) {
	t.Helper()
	if IOMMU() && Linux("6.1") {
		Run(t, "modprobe", "loop")
		Run(t, "losetup", "--find", "--read-only", "/dev/"+b.Name())
	}
}

// Remove has Linux remove the drive, through sysfs. That waits for its commands, so it goes on in the background.
// The result waits for it, finds the drive again, and waits until it can be used.
func (b Bay) Remove(t testing.TB) (restore func()) {
	t.Helper()
	b.keepController(t)
	path, removed := "/sys/block/"+b.Name()+"/device/device/remove", make(chan error, 1)
	go func() { removed <- os.WriteFile(path, []byte("1"), 0) }()
	return func() {
		if err := <-removed; err != nil {
			t.Fatal(err)
		}
		setAttribute(t, "/sys/bus/pci/rescan", "1")
		b.AwaitReady(t)
	}
}

// Unplug asks QEMU's monitor to remove the drive. The guest lets it go five seconds later.
// The result puts it back, and waits until it can be used.
func (b Bay) Unplug(t testing.TB) (plug func()) {
	t.Helper()
	b.keepController(t)
	port := b.port(t)
	ask(t, wire.Request{Op: wire.Unplug, Drive: string(b)})
	return func() { b.plug(t, port) }
}

// The Slot Control register of a port, and its bits.
const (
	slotControl                    = "CAP_EXP+18.w"
	slotOff, slotOn, slotInterrupt = 0x700, 0x100, 0x20 // the first two are power and its light
)

// Yank is like [Bay.Unplug], but takes the drive at once, with no warning to its driver. QEMU deletes
// a device whose slot is switched off, so this switches it off and on while Linux gets no interrupts.
func (b Bay) Yank(t testing.TB) (plug func()) {
	t.Helper()
	set := func(bits int) string { return fmt.Sprintf("%s=%x:%x", slotControl, bits, slotOff|slotInterrupt) }
	b.keepController(t)
	port := b.port(t)
	Run(t, "setpci", "-s", port, set(slotOff), set(slotOn|slotInterrupt))
	return func() { b.plug(t, port) }
}

func (b Bay) port(t testing.TB) string {
	t.Helper()
	function, err := filepath.EvalSymlinks("/sys/block/" + b.Name() + "/device/device")
	if err != nil {
		t.Fatal(err)
	}
	return filepath.Base(filepath.Dir(function))
}

func (b Bay) plug(t testing.TB, port string) {
	t.Helper()
	// The light goes out a second after the power, and QEMU would delete a drive that came between.
	Await(t, "the slot to be switched off", func() bool {
		time.Sleep(200 * time.Millisecond)
		control, _ := strconv.ParseUint(strings.TrimSpace(Run(t, "setpci", "-s", port, slotControl)), 16, 16)
		return control&slotOff == slotOff
	})
	ask(t, wire.Request{Op: wire.Plug, Drive: string(b)})
	b.AwaitReady(t)
}

// AwaitReady waits until the drive can be opened.
func (b Bay) AwaitReady(t testing.TB) {
	t.Helper()
	Await(t, "drive "+string(b), func() bool {
		name := b.Name()
		f, err := os.Open("/dev/" + name)
		f.Close()
		return name != "" && err == nil
	})
}

// forcedWrite matches a write with the FUA bit in the kernel's trace: device, sector and count.
var forcedWrite = regexp.MustCompile(`block_rq_issue: (\d+),(\d+) F?WF\S* \d+ \(\) (\d+) \+ (\d+)`)

// CutPower calls work and then cuts the power of drives that were idle and flushed before. It calls
// forget, which must make the guest drop all that it holds of them by unmounting and closing them.
// The drives are then left with just those writes that work had flushed or forced to the medium.
func CutPower(t testing.TB, bays []Bay, work, forget func()) {
	t.Helper()
	tracefs := t.TempDir()
	if err := unix.Mount("none", tracefs, "tracefs", 0, ""); err != nil {
		t.Fatal(err)
	}
	defer unix.Unmount(tracefs, 0)
	const event = "/events/block/block_rq_issue/enable"
	setAttribute(t, tracefs+"/trace", "\n")
	setAttribute(t, tracefs+event, "1")
	defer setAttribute(t, tracefs+event, "0")

	for _, b := range bays {
		ask(t, wire.Request{Op: wire.WatchPower, Drive: string(b)})
	}
	work()
	for _, b := range bays {
		ask(t, wire.Request{Op: wire.CutPower, Drive: string(b)})
	}
	forced := map[string][]wire.Sectors{}
	for _, match := range forcedWrite.FindAllStringSubmatch(readAttribute(tracefs+"/trace"), -1) {
		device := fmt.Sprint(match[1], ":", match[2])
		start, _ := strconv.ParseInt(match[3], 10, 64)
		count, _ := strconv.ParseInt(match[4], 10, 64)
		forced[device] = append(forced[device], wire.Sectors{Start: start, Count: count})
	}
	forget()
	for _, b := range bays {
		ask(t, wire.Request{Op: wire.RestorePower, Drive: string(b), Forced: forced[readAttribute("/sys/block/"+b.Name()+"/dev")]})
	}
}
