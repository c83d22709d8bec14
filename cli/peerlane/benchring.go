package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/bench"
	"github.com/peerlane/peerlane/internal/display"
)

func benchRingCommand() *cli.Command {
	shared := slices.DeleteFunc(peerFlags(""), func(f cli.Flag) bool { return f.Names()[0] == "queue-pairs" })
	return &cli.Command{
		Name:  "ring",
		Usage: "play an instrument at a set rate, and measure round trips through a ring",
		Description: "The end with the ring waits with --listen ADDR. The instrument names that ADDR and chooses the work.\n" +
			"Both need the same token, and each keeps a core busy. RDMA traffic is not encrypted.",
		ArgsUsage: "[ADDR]",
		Flags: append(append([]cli.Flag{listenFlag()}, shared...),
			&cli.Float64Flag{Name: "rate", Usage: "send `N` messages a second", Value: 10_000},
			sizeFlag("size", "put `N` bytes in each message and reply", "32", 32),
			&cli.GenericFlag{Name: "slot-size", Usage: "give each slot and reply `N` bytes", DefaultText: "--size, rounded up to 16", Value: new(size)},
			&cli.IntFlag{Name: "slots", Usage: "use a ring of `N` slots", Value: 1024},
			&cli.BoolFlag{Name: "reliable", Usage: "use a reliable connection", DisableDefaultText: true},
			&cli.Float64Flag{Name: "seconds", Aliases: []string{"D"}, Usage: "run for `N` seconds", Value: 5},
			&cli.BoolFlag{Name: "by-hand", Usage: "play against your own ring: print this end's endpoint, and read the ring's from standard input", DisableDefaultText: true},
		),
		Action: suggestHost(func(c *cli.Context) error {
			result, err := benchRing(c)
			if err != nil {
				return err
			}
			return printBenchRing(c, result)
		}),
	}
}

func benchRing(c *cli.Context) (*bench.RingResult, error) {
	o := bench.RingOptions{Rate: c.Float64("rate"), Size: sizeOf(c, "size"), SlotSize: sizeOf(c, "slot-size"), Slots: c.Int("slots"), Reliable: c.Bool("reliable")}
	// To the library, zero means the default.
	if o.Rate == 0 || o.Size == 0 || o.Slots == 0 {
		return nil, usagef("--rate, --size and --slots cannot be 0")
	}
	var err error
	if o.Duration, err = benchDuration(c); err != nil {
		return nil, err
	}
	ringFlags := []string{"gpu", "route"}
	if c.Bool("by-hand") {
		if err := refuseFlags(c, append(ringFlags, "listen")...); err != nil {
			return nil, err
		}
		return benchRingByHand(c, o)
	}
	serving, address, err := whichEnd(c, ringFlags, []string{"rate", "size", "slot-size", "slots", "reliable", "seconds"})
	if err != nil {
		return nil, err
	}
	e, err := newEnd(c, bench.RingService, address)
	if err != nil {
		return nil, err
	}
	defer e.manager.Close()
	if o.Conn = e.options; serving {
		return bench.ServeRing(c.Context, e.manager, e.accept, o)
	}
	return bench.RunRing(c.Context, e.manager, e.meeting.Dial, o)
}

func benchRingByHand(c *cli.Context, o bench.RingOptions) (_ *bench.RingResult, err error) {
	if c.NArg() != 0 {
		return nil, usagef("--by-hand takes no ADDR")
	}
	if o.Conn, err = connOptions(c); err != nil {
		return nil, err
	}
	m, err := newManager(c)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	return bench.RunRingByHand(c.Context, m, func(own peerlane.RingEndpoint) (peerlane.RingEndpoint, error) {
		fmt.Fprintln(c.App.ErrWriter, "connect the ring to this endpoint, then enter the ring's:")
		if err := json.NewEncoder(c.App.ErrWriter).Encode(own); err != nil {
			return own, err
		}
		var theirs peerlane.RingEndpoint
		read := make(chan error, 1)
		go func() { read <- json.NewDecoder(io.LimitReader(c.App.Reader, 4096)).Decode(&theirs) }()
		select {
		case <-c.Context.Done():
			return own, c.Context.Err()
		case err := <-read:
			if err != nil {
				err = fmt.Errorf("the ring's endpoint must be JSON like the line above: %w", err)
			}
			return theirs, err
		}
	}, o)
}

func printBenchRing(c *cli.Context, r *bench.RingResult) error {
	if c.Bool("json") {
		return printJSON(c, r)
	}
	out := bufio.NewWriter(c.App.Writer)
	fmt.Fprintf(out, "%d messages of %s in %s, through %d slots; %d unanswered\n", r.Messages, display.Size(r.Size), display.Seconds(r.Seconds), r.Slots, r.Unanswered)
	fmt.Fprintf(out, "  rate        %.0f a second, of %.0f asked for; %d were due and not sent\n", r.MessagesPerSecond, r.Rate, r.Unsent)
	l := r.Latency
	fmt.Fprintf(out, "  round trip  mean %s, p50 %s, p90 %s, p99 %s, p99.9 %s, p99.99 %s, max %s\n", display.Seconds(l.Mean),
		display.Seconds(l.P50), display.Seconds(l.P90), display.Seconds(l.P99), display.Seconds(l.P999), display.Seconds(l.P9999), display.Seconds(l.Max))
	if r.Messages-r.Unanswered < 10_000 {
		fmt.Fprintln(out, "              with under 10,000 replies, p99.99 is only the maximum")
	}
	printHistogram(out, r.Histogram)

	info := r.Instrument
	if ring := r.Ring; ring != nil {
		n := ring.Counts
		fmt.Fprintf(out, "ring in %s, %s: %d published, %d lost, %d late, %d overrun, with the warm-up\n",
			memoryName(ring.GPU), display.Printable(string(ring.Route)), n.Published, n.Lost, n.Late, n.Overrun)
		fmt.Fprintln(out, "the CPU answered with prepared replies; no kernel ran")
		info = ring.RingInfo
	}
	printPath(out, info.Path, 1, info.Means, info.Reasons, nil)
	if info.Reliable {
		fmt.Fprintf(out, "the connection is reliable: %s\n", display.Printable(info.WhyReliable))
	}
	return out.Flush()
}

// printHistogram draws bars by the logarithm of the count, or the tail would have none.
func printHistogram(out io.Writer, bins []bench.Bin) {
	var total, most, sum int64
	for _, bin := range bins {
		total, most = total+bin.Count, max(most, bin.Count)
	}
	for _, bin := range bins {
		sum += bin.Count
		bar := math.Ceil(30 * math.Log1p(float64(bin.Count)) / math.Log1p(float64(most)))
		fmt.Fprintf(out, "  %9s to %-9s %10d %9.4f%%  %s\n", display.Seconds(bin.Least), display.Seconds(bin.Below), bin.Count,
			100*float64(sum)/float64(total), strings.Repeat("█", int(bar)))
	}
}
