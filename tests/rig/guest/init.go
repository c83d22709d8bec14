// Package guest is process 1 of the rig's virtual machine. It makes system calls where a script
// would start programs, because each program costs a good part of a second under emulation.
package guest

import (
	"encoding/gob"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peerlane/peerlane/tests/rig/wire"
)

// Main sets the machine up, runs the job and waits for the host to cut the power. A failure goes
// to the console and panics the kernel, upon which the host shows the console.
func Main() {
	log.SetFlags(0)
	log.SetPrefix("rig: ")
	if err := run(); err != nil {
		log.Fatal(err)
	}
	time.Sleep(time.Hour)
}

func run() error {
	var job wire.Job
	f, err := os.Open(wire.JobFile)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := gob.NewDecoder(f).Decode(&job); err != nil {
		return err
	}
	for _, path := range job.Modules {
		if err := loadModule(path); err != nil {
			return err
		}
	}
	if err := switchRoot(job); err != nil {
		return err
	}
	if err := setUpDevices(job); err != nil {
		return err
	}
	if err := errors.Join(enter(job), checkModes(), setUpNetwork(job.Role)); err != nil {
		return err
	}
	host, err := connect(job.Role)
	if err != nil {
		return err
	}
	// Booting was quiet for speed. From here on, the console is what explains a hang.
	if err := write("/proc/sys/kernel/printk", "7"); err != nil {
		return err
	}
	if job.Role == wire.Second {
		return serveFirst(host)
	}
	// The answer comes once the second guest is up.
	if err := host.other.check(); err != nil {
		return err
	}
	status, err := runCommand(job, host)
	if err != nil {
		return err
	}
	exit := wire.Exit{Status: status}
	if err := errors.Join(checkTaint(), host.other.check()); err != nil {
		exit.Fault = err.Error()
	}
	return host.send(wire.Event{Exit: &exit})
}

func loadModule(path string) error {
	image, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	// ENODEV comes from a driver for an instruction that this CPU lacks.
	if err := unix.InitModule(image, ""); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("load %s: %w", filepath.Base(path), err)
	}
	return nil
}

// checkTaint catches a warning even if the command has silenced the console.
func checkTaint() error {
	const badPage, oops, warning, softLockup = 1 << 5, 1 << 7, 1 << 9, 1 << 14
	taint, err := strconv.Atoi(read("/proc/sys/kernel/tainted"))
	if err != nil {
		return err
	}
	if taint&(badPage|oops|warning|softLockup) != 0 {
		return fmt.Errorf("the kernel reported a fault (taint %#x)", taint)
	}
	return nil
}

// await polls for something that a driver creates in the background.
func await(what string, find func() string) (string, error) {
	for start := time.Now(); time.Since(start) < time.Minute; time.Sleep(20 * time.Millisecond) {
		if found := find(); found != "" {
			return found, nil
		}
	}
	return "", fmt.Errorf("%s did not appear", what)
}

// read returns a kernel attribute, or nothing if it is absent.
func read(path string) string {
	text, _ := os.ReadFile(path)
	return strings.TrimSpace(string(text))
}

func write(path, text string) error { return os.WriteFile(path, []byte(text), 0) }
