package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	rig            = "build/rig"
	defaultMachine = "default"
	pairMachine    = "pair"
	iommuMachine   = "iommu"
	outputDir      = "build/e2e"
)

// binary is the tests of the package in a directory.
type binary struct {
	dir  string
	race bool
}

// path is absolute, since each binary runs in its own directory.
func (b binary) path() string {
	top, _ := os.Getwd()
	name := strings.ReplaceAll(strings.TrimPrefix(b.dir, top+"/"), "/", "-")
	if b.race {
		name += "+race"
	}
	return filepath.Join(top, outputDir, name+".test")
}

// compile returns, for each boot, the binaries that it runs.
func compile(patterns []string, boots []boot) (map[boot][]binary, error) {
	const format = "{{if or .TestGoFiles .XTestGoFiles}}{{.Dir}}{{end}}"
	dirs, err := lines("go", append([]string{"list", "-tags", "e2e", "-f", format}, patterns...)...)
	if err != nil {
		return nil, err
	}
	binaries, built := map[boot][]binary{}, map[binary]bool{}
	for _, b := range boots {
		for _, dir := range dirs {
			bin := binary{dir, b.race}
			if !b.runs(dir) {
				continue
			}
			if binaries[b] = append(binaries[b], bin); built[bin] {
				continue
			}
			built[bin] = true
			if _, err := lines("go", "test", "-c", "-vet=off", fmt.Sprint("-race=", b.race), "-tags", "e2e", "-ldflags=-w", "-o", bin.path(), dir); err != nil {
				return nil, err
			}
		}
	}
	return binaries, os.MkdirAll(outputDir, 0o755)
}

// guestScript takes the patterns to run and to leave out, a binary's time limit, then each binary after
// its directory. A marker ends each one's output.
const (
	marker      = "\x1eexit status "
	guestScript = `run=$1 skip=$2 limit=$3; shift 3
while [ $# -gt 0 ]; do
	cd "$1" && "$2" -test.v=test2json -test.timeout="$limit" -test.run="$run" -test.skip="$skip" 2>&1
	printf '\n` + marker + `%d\n' $?
	shift 2
done`
)

func (b boot) execute(binaries []binary, total *tally) error {
	r := newReport(b.name(), runsElsewhere)
	args := []string{
		"--kernel", b.kernel, "--machine", b.machine, fmt.Sprint("--iommu=", b.iommu), fmt.Sprint("--debug=", b.debug),
		"--timeout", b.limit().String(),
		// A test that hangs times out first, and so shows its stacks.
		"--", "sh", "-c", guestScript, "sh", b.run, b.leftOut(), (b.limit() * 5 / 7).String(),
	}
	for _, bin := range binaries {
		args = append(args, bin.dir, bin.path())
	}
	// The log can be followed while the machine runs.
	logPath := filepath.Join(outputDir, b.name()+".log")
	logFile, err := os.Create(logPath)
	if err != nil {
		return err
	}
	defer logFile.Close()
	var stderr bytes.Buffer
	cmd := exec.Command(rig, args...)
	cmd.Stdout, cmd.Stderr = logFile, &stderr
	rigErr := cmd.Run()
	log, err := os.ReadFile(logPath)
	if err != nil {
		return err
	}

	rest := string(log)
	for _, bin := range binaries {
		if rest == "" {
			break
		}
		var output, status string
		output, rest, _ = strings.Cut(rest, marker)
		status, rest, _ = strings.Cut(rest, "\n")
		if err := r.readBinary(filepath.Base(bin.dir), output, status); err != nil {
			return err
		}
	}
	if rigErr != nil {
		r.fail("the rig", fmt.Sprintln(rigErr, &stderr))
	} else if r.passed == 0 && len(r.failures) == 0 {
		r.fail("the boot", "no test ran\n")
	}
	total.add(r)
	return nil
}
