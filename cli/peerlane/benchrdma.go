package main

import (
	"bufio"
	"fmt"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane/diag/bench"
	"github.com/peerlane/peerlane/internal/display"
)

func benchRDMACommand() *cli.Command {
	return &cli.Command{
		Name:  "rdma",
		Usage: "measure RDMA between two machines, by perftest's conventions",
		Description: "One end waits with --listen ADDR. The other names that ADDR and chooses the work.\n" +
			"Both need the same token. RDMA traffic is not encrypted.",
		ArgsUsage: "[ADDR]",
		Flags: append(append([]cli.Flag{listenFlag()}, peerFlags("1")...),
			&cli.StringFlag{Name: "op", Usage: "measure `OP`: write, read or send", Value: "write"},
			&cli.BoolFlag{Name: "latency", Usage: "measure latency rather than bandwidth", DisableDefaultText: true},
			&cli.GenericFlag{Name: "size", Aliases: []string{"s"}, Usage: "move `N` bytes per message", DefaultText: "64k, or 2 for latency", Value: new(size)},
			&cli.IntFlag{Name: "depth", Aliases: []string{"t"}, Usage: "keep `N` messages in flight per queue pair", DefaultText: "128"},
			&cli.Float64Flag{Name: "seconds", Aliases: []string{"D"}, Usage: "run for `N` seconds", Value: 5},
			sizeFlag("max-size", "with --listen, refuse messages of more than `N` bytes", "1G", 1<<30),
		),
		Action: suggestHost(benchRDMA),
	}
}

// whichEnd tells a benchmark's server from its client, and refuses the flags of the other.
func whichEnd(c *cli.Context, servers, clients []string) (serving bool, address string, err error) {
	serving, address = c.IsSet("listen"), c.Args().First()
	if serving && c.NArg() != 0 || !serving && c.NArg() != 1 {
		return false, "", usagef("give either --listen ADDR or the ADDR of an end that listens")
	}
	if serving {
		return true, c.String("listen"), refuseFlags(c, clients...)
	}
	return false, address, refuseFlags(c, servers...)
}

func refuseFlags(c *cli.Context, flags ...string) error {
	for _, flag := range flags {
		if c.IsSet(flag) {
			return usagef("--%s belongs at the other end", flag)
		}
	}
	return nil
}

func benchRDMA(c *cli.Context) error {
	serving, address, err := whichEnd(c, []string{"max-size"}, []string{"op", "latency", "size", "depth", "seconds"})
	if err != nil {
		return err
	}
	// To the library, zero means the default.
	if c.IsSet("size") && sizeOf(c, "size") == 0 || c.IsSet("depth") && c.Int("depth") == 0 || sizeOf(c, "max-size") == 0 {
		return usagef("--size, --depth and --max-size cannot be 0")
	}
	duration, err := benchDuration(c)
	if err != nil {
		return err
	}
	e, err := newEnd(c, bench.RDMAService, address)
	if err != nil {
		return err
	}
	defer e.manager.Close()

	options := bench.RDMAOptions{
		Conn: e.options, Op: c.String("op"), Latency: c.Bool("latency"), Size: sizeOf(c, "size"),
		Duration: duration, MaxSize: sizeOf(c, "max-size"),
	}
	options.Conn.Depth = c.Int("depth")
	var result *bench.RDMAResult
	if serving {
		result, err = bench.ServeRDMA(c.Context, e.manager, e.accept, options)
	} else {
		result, err = bench.RunRDMA(c.Context, e.manager, e.meeting.Dial, options)
	}
	if err != nil {
		return err
	}
	return printBenchRDMA(c, result)
}

func printBenchRDMA(c *cli.Context, r *bench.RDMAResult) error {
	if c.Bool("json") {
		return printJSON(c, r)
	}
	out := bufio.NewWriter(c.App.Writer)
	fmt.Fprintf(out, "%d %ss of %s at depth %d in %s, with %s\n", r.Messages, r.Op, display.Size(r.Size), r.Depth, display.Seconds(r.Seconds), memoryName(r.GPU))
	if l := r.Latency; l != nil {
		fmt.Fprintf(out, "  latency  mean %s, p50 %s, p99 %s, p99.9 %s, max %s; %s\n",
			display.Seconds(l.Mean), display.Seconds(l.P50), display.Seconds(l.P99), display.Seconds(l.P999), display.Seconds(l.Max),
			map[bool]string{true: "half a round trip", false: "a whole round trip"}[r.Halved])
	} else {
		fmt.Fprintf(out, "  speed    %s Gb/s, %s MiB/s, %.0f messages/s\n",
			display.ThreeDigits(r.BytesPerSecond*8/1e9), display.ThreeDigits(r.BytesPerSecond/(1<<20)), r.MessagesPerSecond)
	}
	fmt.Fprintf(out, "  CPU      %s s, %d allocations\n", display.ThreeDigits(r.CPUSeconds), r.Allocations)
	for route, bytes := range r.Routes.All {
		fmt.Fprintf(out, "  %-8s %s\n", route, display.Size(bytes))
	}
	for _, reason := range r.Reasons {
		fmt.Fprintf(out, "           %s\n", display.Printable(reason))
	}
	printPath(out, r.Path, r.QueuePairs, r.Registration, r.RegistrationReasons, r.Reasons)
	return out.Flush()
}
