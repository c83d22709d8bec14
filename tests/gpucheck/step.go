package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/peerlane/peerlane/diag/certify"
)

// grace is what a program gets to end in, after each of SIGTERM and SIGKILL.
const grace = 3 * time.Second

var (
	errNoTime      = errors.New("earlier steps had used up the time")
	errInterrupted = errors.New("interrupted")
)

// step is one run of a program.
type step struct {
	name string
	// dir is relative to the bundle.
	dir         string
	environment []string
	command     []string
}

// phase lets the steps that follow run until a share of the whole time has passed, and
// each for at most another share. So a phase inherits what the earlier ones left,
// and nothing that hangs can take the time of a later one.
func (c *checker) phase(until, each float64) {
	c.deadline, c.each = c.started.Add(time.Duration(until*float64(c.budget))), time.Duration(each*float64(c.budget))
}

// allowance is how long a step may take if it starts now.
func (c *checker) allowance() time.Duration { return min(c.each, time.Until(c.deadline)) }

// run returns a step's output, which it also logs.
func (c *checker) run(s step) (string, error) {
	c.save("The run ended during the step " + s.name + ".")
	limit, start := c.allowance(), time.Now()
	if c.ctx.Err() != nil {
		return "", errInterrupted
	} else if limit < c.each/20 {
		return "", errNoTime
	}
	fmt.Println("running", s.name)
	// A file, unlike a pipe, cannot be held open against us by a stray child.
	logFile, err := os.Create(filepath.Join(c.results, "logs", strings.NewReplacer("/", "-", " ", "-").Replace(s.name)+".log"))
	if err != nil {
		return "", err
	}
	defer logFile.Close()
	cmd := exec.Command(s.command[0], s.command[1:]...)
	cmd.Dir, cmd.Env = filepath.Join(c.bundle, s.dir), append(os.Environ(), s.environment...)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = logFile, logFile, &syscall.SysProcAttr{Setpgid: true}
	if err = cmd.Start(); err == nil {
		err = c.await(cmd, limit)
	}
	output, readErr := os.ReadFile(logFile.Name())
	c.steps = append(c.steps, finished{s.name, time.Since(start), string(output), err})
	return string(output), cmp.Or(err, readErr)
}

// await cuts off a program and its children. One that is stuck in a driver is left behind.
func (c *checker) await(cmd *exec.Cmd, limit time.Duration) (err error) {
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	select {
	case err := <-ended:
		return err
	case <-c.ctx.Done():
		err = errInterrupted
	case <-time.After(limit):
		err = fmt.Errorf("cut off after %v", limit.Round(time.Second))
	}
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		syscall.Kill(-cmd.Process.Pid, signal)
		select {
		case <-ended:
			syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
			return err
		case <-time.After(grace):
		}
	}
	return fmt.Errorf("%w, and process %d would not end", err, cmd.Process.Pid)
}

// scratch makes a directory in each parent, so that a step that is cut off leaves no files.
func scratch(parents ...string) (dirs []string, remove func(), err error) {
	remove = func() {
		for _, dir := range dirs {
			os.RemoveAll(dir)
		}
	}
	for _, parent := range parents {
		dir, err := os.MkdirTemp(parent, "gpu-check")
		if err == nil {
			dirs, err = append(dirs, dir), os.Chmod(dir, 0o755)
		}
		if err != nil {
			return dirs, remove, err
		}
	}
	return dirs, remove, nil
}

// addFailure records a step that gave no results.
func (l *ledger) addFailure(name, output string, err error) {
	if err == errNoTime || err == errInterrupted {
		l.add(certify.NotRun, name, err.Error())
	} else {
		l.add(certify.Failed, name, lastWords(output, err))
	}
}

// lastWords explains a program's failure in one line.
func lastWords(output string, err error) string { return fmt.Sprintf("%v: %s", err, lastLine(output)) }

func lastLine(output string) string {
	output = strings.TrimSpace(output)
	return output[strings.LastIndexByte(output, '\n')+1:]
}
