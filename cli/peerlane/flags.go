package main

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"

	"github.com/docker/go-units"
	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane"
)

// size is a flag's value in bytes. Every suffix is a power of 1024.
type size int64

// The pattern keeps fractions, signs and exponents from go-units, which would take them.
var sizePattern = regexp.MustCompile(`^([0-9]+)([kmgtibKMGTIB]*)$`)

func (s *size) Set(text string) error {
	junk := errors.New("want a size such as 4096, 4k, 1M or 2GiB")
	match := sizePattern.FindStringSubmatch(text)
	if match == nil {
		return junk
	}
	// It is given only the unit: it multiplies as floats, which round and overflow unseen.
	unit, err := units.RAMInBytes("1" + match[2])
	if err != nil {
		return junk
	}
	n, err := strconv.ParseInt(match[1], 10, 64)
	if err != nil || n > math.MaxInt64/unit {
		return errors.New("too large")
	}
	*s = size(n * unit)
	return nil
}

func (s *size) String() string { return strconv.FormatInt(int64(*s), 10) }

func sizeFlag(name, usage, defaultText string, value size) cli.Flag {
	return &cli.GenericFlag{Name: name, Usage: usage, DefaultText: defaultText, Value: &value}
}

func sizeOf(c *cli.Context, name string) int64 { return int64(*c.Generic(name).(*size)) }

// placementFlags say where the buffer is and which routes may reach it.
func placementFlags() []cli.Flag {
	return []cli.Flag{
		&cli.IntFlag{Name: "gpu", Usage: "use the GPU with CUDA ordinal `N`"},
		&cli.BoolFlag{Name: "host", Usage: "use host memory; needs no GPU", DisableDefaultText: true},
		&cli.StringFlag{Name: "route", Usage: "`POLICY`: auto, p2p or staged", DefaultText: "$PEERLANE_ROUTE, else auto"},
	}
}

// newManager checks the placement flags and returns a manager for them.
func newManager(c *cli.Context) (*peerlane.Manager, error) {
	if c.Bool("host") && c.IsSet("gpu") {
		return nil, usagef("--gpu and --host exclude each other")
	}
	if c.Int("gpu") < 0 {
		return nil, usagef("--gpu %d is negative", c.Int("gpu"))
	}
	m, err := peerlane.New(&peerlane.Options{Policy: peerlane.Policy(c.String("route"))})
	if err != nil {
		return nil, usageError{err}
	}
	return m, nil
}

// chosenGPU returns the placement flags' CUDA ordinal, or -1 for host memory.
func chosenGPU(c *cli.Context) int {
	if c.Bool("host") {
		return -1
	}
	return c.Int("gpu")
}

// suggestHost wraps the action of a command that has the placement flags.
func suggestHost(action cli.ActionFunc) cli.ActionFunc {
	return func(c *cli.Context) error {
		err := action(c)
		if errors.Is(err, peerlane.ErrNoGPU) {
			err = fmt.Errorf("%w; --host needs none", err)
		}
		return err
	}
}
