// Gpucheck runs certify, the end-to-end tests, PyTorch and the GPU's benchmarks on a
// machine with a real GPU. It is the program "run" in the archive that bundle.sh makes.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/peerlane/peerlane/diag/certify"
	"github.com/peerlane/peerlane/gpu"
)

// checker is one run.
type checker struct {
	ledger
	ctx             context.Context
	bundle, results string
	dirs            []string
	// direct holds the dirs that certify passed on the direct route with GPU 0,
	// and noDirect says why another is not among them.
	direct   []string
	noDirect string

	started, deadline time.Time
	budget, each      time.Duration

	// The parts of the report:
	heading, certified string
	steps              []finished
	figures            []string
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("gpu-check: ")
	results := flag.String("results", "gpu-check-results", "write the report and the logs into a new directory under `DIR`")
	size := flag.String("size", "128M", "certify's --size")
	seconds := flag.String("seconds", "0.25", "certify's --seconds")
	mib := flag.String("mib", "2560", "the benchmarks' MIB")
	budget := flag.Duration("time", 9*time.Minute, "the time that the steps share")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	context.AfterFunc(ctx, stop)
	c, err := newChecker(ctx, *results, *budget)
	if err != nil {
		log.Fatal(err)
	}
	c.save("The run ended while it looked for GPUs.")
	if err := c.describeGPUs(); err != nil {
		c.add(certify.Failed, "start", "this check needs a GPU: "+err.Error())
	} else {
		fmt.Print(c.heading)
		c.phase(0.2, 0.2)
		c.certify(*size, *seconds)
		c.phase(0.45, 0.125)
		c.tests("tests/gpucheck")
		c.phase(0.55, 0.08)
		c.torch()
		c.phase(0.8, 0.125)
		c.bench(*mib)
		c.phase(1, 0.125)
		c.tests("tests/e2e")
	}
	if ctx.Err() != nil {
		c.add(certify.Failed, "the run", "interrupted")
	}
	c.save("")
	summary, status := c.summary()
	fmt.Printf("\n%sThe run took %v. Report: %s\n", summary, time.Since(c.started).Round(time.Second), c.reportPath())
	os.Exit(status)
}

// describeGPUs gives up on a driver that does not answer.
func (c *checker) describeGPUs() error {
	var text string
	ended := make(chan error, 1)
	go func() {
		count, err := gpu.Count()
		for ordinal := 0; ordinal < count && err == nil; ordinal++ {
			var properties gpu.Properties
			properties, err = gpu.Describe(ordinal)
			text += fmt.Sprintf("GPU %d: %q\n", ordinal, properties.Name)
		}
		ended <- err
	}()
	select {
	case err := <-ended:
		c.heading = fmt.Sprintf("%sDirectories: %q\n", text, c.dirs)
		return err
	case <-time.After(c.budget / 10):
		return errors.New("CUDA does not answer")
	}
}

func newChecker(ctx context.Context, results string, budget time.Duration) (*checker, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	c := &checker{ctx: ctx, bundle: filepath.Dir(self), started: time.Now(), budget: budget}
	if c.results, err = filepath.Abs(filepath.Join(results, time.Now().UTC().Format("20060102-150405"))); err != nil {
		return nil, err
	}
	for _, dir := range filepath.SplitList(cmp.Or(os.Getenv("PEERLANE_TEST_DIRS"), c.results)) {
		if dir == "" {
			continue
		}
		if dir, err = filepath.Abs(dir); err != nil {
			return nil, err
		} else if !slices.Contains(c.dirs, dir) {
			c.dirs = append(c.dirs, dir)
		}
	}
	// Without PEERLANE_RIG, every test that would load a module or make a device skips.
	for _, name := range []string{"PEERLANE_RIG", "PEERLANE_ROUTE", "PEERLANE_P2P_WRITES"} {
		os.Unsetenv(name)
	}
	os.Setenv("PATH", filepath.Join(c.bundle, "build")+":"+os.Getenv("PATH"))
	return c, os.MkdirAll(filepath.Join(c.results, "logs"), 0o755)
}
