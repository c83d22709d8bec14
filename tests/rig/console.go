package main

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// kernelFault matches the first line of a warning, an oops, a stall, a DMA that went astray, or
// a report by slub_debug, page poisoning or lockdep.
var kernelFault = regexp.MustCompile(`WARNING: |BUG:|kernel BUG at|Oops|general protection fault,|Kernel panic|` +
	`blocked for more than|detected stall|DMAR: .*fault|` +
	`BUG \S+ \(.*\): |pagealloc: (memory corruption|single bit error)|trying to register non-static key`)

const consoleLines = 80

// judge fails a run whose kernel complained, and adds the evidence to any failure.
func judge(err error, console, qemuOutput string) error {
	lines := strings.Split(strings.TrimSpace(strings.ReplaceAll(console, "\r", "")), "\n")
	start := max(0, len(lines)-consoleLines)
	if fault := slices.IndexFunc(lines, kernelFault.MatchString); fault >= 0 {
		// The first fault explains the later ones.
		start = max(0, fault-consoleLines/8)
		err = errors.Join(errors.New("the kernel reported a fault"), err)
	}
	if err == nil {
		return nil
	}
	if log := strings.Join(lines[start:min(start+consoleLines, len(lines))], "\n"); log != "" {
		err = fmt.Errorf("%w\nkernel log:\n%s", err, log)
	}
	if qemuOutput != "" {
		err = fmt.Errorf("%w\n%s", err, strings.TrimSpace(qemuOutput))
	}
	return err
}
