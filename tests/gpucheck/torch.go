package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/diag/certify"
)

const (
	// dropIn is relative to the bundle, because LD_PRELOAD cannot hold a space.
	dropIn = "./build/cufile/libcufile.so.0"
	// cannotRun is a script's exit status when PyTorch is wanting.
	cannotRun = 77
)

func (c *checker) torch() {
	python, err := exec.LookPath(cmp.Or(os.Getenv("PYTHON"), "python3"))
	if err == nil {
		python, err = filepath.Abs(python)
	}
	if err != nil {
		c.add(certify.NotRun, "PyTorch", err.Error())
		return
	}
	for i, dir := range c.dirs {
		peer := slices.Contains(c.direct, dir)
		for _, expandable := range []string{"False", "True"} {
			setting := "expandable_segments:" + expandable
			// run gives a script a new directory as its last argument, and returns its output if it succeeds.
			run := func(what string, environment []string, script ...string) (name, output string, ok bool) {
				name = fmt.Sprintf("%s: %q, %s", what, dir, setting)
				dirs, remove, err := scratch(dir)
				if err == nil {
					output, err = c.run(step{
						name: fmt.Sprintf("%s %d expandable %s", what, i, expandable), command: slices.Concat([]string{python}, script, dirs[:1]),
						environment: append(environment, "PEERLANE_P2P_WRITES=1", "PYTORCH_CUDA_ALLOC_CONF="+setting),
					})
				}
				remove()
				if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == cannotRun {
					c.add(certify.NotRun, name, lastLine(output))
				} else if err != nil {
					// The script's own last words come before the library's summary.
					c.addFailure(name, summaryLine.ReplaceAllString(output, ""), err)
				}
				return name, output, err == nil
			}
			route := map[bool]string{true: "relay", false: "any"}[peer]
			if name, _, ok := run("Python package", []string{"PYTHONPATH=python"}, "python/tests/cuda_tensors.py", "cuda", route); ok {
				c.add(certify.Passed, name, "")
			}
			name, output, ok := run("PyTorch", []string{"LD_PRELOAD=" + dropIn, "PEERLANE_CUFILE_SUMMARY=1"}, "torch_gds.py", dropIn)
			if !ok {
				continue
			}
			// Only recent PyTorch makes segments that can be pinned.
			if err := judgeTorch(output, peer, peer && expandable == "False"); err != nil {
				c.add(certify.Failed, name, err.Error())
			} else {
				c.add(certify.Passed, name, "")
			}
		}
	}
}

var (
	askedLine   = regexp.MustCompile(`asked for (\d+) bytes each way; (\d+) of those written are ragged`)
	summaryLine = regexp.MustCompile(`peerlane-cufile: pid \d+: (.*)`)
)

// judgeTorch compares what the script asked for with what our library counted.
// Right bytes alone would not show whose library moved them.
func judgeTorch(output string, wantPeer, wantDirect bool) error {
	match := askedLine.FindStringSubmatch(output)
	if match == nil {
		return errors.New("the script did not finish")
	}
	asked, _ := strconv.ParseInt(match[1], 10, 64)
	ragged, _ := strconv.ParseInt(match[2], 10, 64)
	for _, direction := range []string{"reads", "writes"} {
		var direct, relay, staged, host int64
		for _, line := range summaryLine.FindAllStringSubmatch(output, -1) {
			if counts, ok := strings.CutPrefix(line[1], direction+": "); ok {
				if _, err := fmt.Sscanf(counts, "direct=%d relay=%d staged=%d host=%d", &direct, &relay, &staged, &host); err != nil {
					return fmt.Errorf("the library's summary %q: %w", line[1], err)
				}
			}
		}
		if counted := direct + relay + staged + host; counted != asked {
			return fmt.Errorf("peerlane's libcufile counted %d of the %d bytes of %s; did another library move them?", counted, asked, direction)
		}
		var wantStaged int64
		if direction == "writes" {
			wantStaged = ragged
		}
		if wantPeer && (staged != wantStaged || host > 0) || wantDirect && direct == 0 {
			return fmt.Errorf("certify passed the direct route, but %s went %d direct, %d relay, %d staged and %d host, with %d ragged",
				direction, direct, relay, staged, host, wantStaged)
		}
	}
	return nil
}
