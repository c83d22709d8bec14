package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"math/bits"
	"net"
	"net/netip"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane/rdma/roce"
)

func roceGenerateCommand() *cli.Command {
	d := roce.DefaultTraffic()
	const messages, trouble, ends, ring = "1. Messages", "2. Loss and congestion", "3. Addresses", "4. NVQLink"
	return &cli.Command{
		Name:      "generate",
		Usage:     "write a capture of RoCE traffic and PFC frames; it sends nothing",
		ArgsUsage: "OUT (pcapng if so named, else pcap; - for standard output)",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "output", Aliases: []string{"o"}, Usage: "another way to name `OUT`", TakesFile: true},
			&cli.StringFlag{Category: messages, Name: "transport", Usage: "`TYPE`: rc, uc or ud", DefaultText: "rc"},
			&cli.StringFlag{Category: messages, Name: "op", DefaultText: "write, and send for ud",
				Usage: "`OPERATION`: write, write-imm, send, send-imm, send-inv, read, compare-swap or fetch-add"},
			&cli.Int64Flag{Category: messages, Name: "messages", Aliases: []string{"n"}, Usage: "send `N` messages", Value: d.Messages},
			&cli.StringFlag{Category: messages, Name: "size", Usage: "message `SIZES`, with commas between, taken in turn", DefaultText: "16k; 256 for ud and NVQLink"},
			sizeFlagIn(messages, "mtu", "`BYTES` of payload in a packet, from 256 to 4096", "4096", size(d.MTU)),
			&cli.Float64Flag{Category: messages, Name: "rate", Usage: "send `N` messages a second", DefaultText: "back to back"},
			&cli.Float64Flag{Category: messages, Name: "link-speed", Usage: "the link carries `GBITS` per second", Value: d.LinkSpeed},
			&cli.IntFlag{Category: messages, Name: "queue-pairs", Usage: "share the messages between `N` queue pairs", Value: d.QueuePairs},

			&cli.Float64Flag{Category: trouble, Name: "loss", Usage: "lose `PERCENT` of the packets with data"},
			&cli.Float64Flag{Category: trouble, Name: "ecn", Usage: "mark `PERCENT` of them as congested, and answer each with a CNP"},
			&cli.Int64Flag{Category: trouble, Name: "pauses", Usage: "pause `N` times"},
			&cli.DurationFlag{Category: trouble, Name: "pause-time", Usage: "each pause lasts for `TIME`", Value: d.PauseTime},
			&cli.IntFlag{Category: trouble, Name: "priority", Usage: "the traffic's, and the one paused: `N` from 0 to 7", Value: d.Priority},
			&cli.IntFlag{Category: trouble, Name: "dscp", Usage: "the DSCP `N`", DefaultText: "8 × priority + 2"},
			&cli.Uint64Flag{Category: trouble, Name: "seed", Usage: "`N` chooses what is lost and marked", Value: d.Seed},

			&cli.StringFlag{Category: ends, Name: "source", Usage: "the sender's `IP`, v4 or v6", Value: d.Source.IP.String()},
			&cli.StringFlag{Category: ends, Name: "destination", Usage: "the receiver's `IP`", Value: d.Destination.IP.String()},
			&cli.StringFlag{Category: ends, Name: "source-mac", Usage: "the sender's `MAC`", Value: d.Source.MAC.String()},
			&cli.StringFlag{Category: ends, Name: "destination-mac", Usage: "the receiver's `MAC`", Value: d.Destination.MAC.String()},
			&cli.IntSliceFlag{Category: ends, Name: "vlan", Usage: "tag with `ID`; twice for QinQ, the outer first"},
			&cli.Uint64Flag{Category: ends, Name: "source-qp", Usage: "the sender's queue pair `N`", Value: uint64(d.Source.QP)},
			&cli.Uint64Flag{Category: ends, Name: "qp", Usage: "the receiver's queue pair `N`", Value: uint64(d.Destination.QP)},
			&cli.Uint64Flag{Category: ends, Name: "psn", Usage: "begin with sequence number `N`"},
			&cli.Uint64Flag{Category: ends, Name: "address", Usage: "the receiver's memory is at `N`"},
			&cli.Uint64Flag{Category: ends, Name: "rkey", Usage: "and has the key `N`; for ud, the Q_Key", Value: uint64(d.RKey)},

			&cli.BoolFlag{Category: ring, Name: "nvqlink", Usage: "write RPC requests into a ring of slots, over uc", DisableDefaultText: true},
			&cli.IntFlag{Category: ring, Name: "slots", Usage: "the ring has `N` slots", Value: 64},
			sizeFlagIn(ring, "slot-size", "a slot has `BYTES`", "the largest size, rounded up to a power of two", 0),
			&cli.StringFlag{Category: ring, Name: "function", Usage: "the requests call `NAME`", Value: "echo"},
		},
		Action: roceGenerate,
	}
}

func sizeFlagIn(category, name, usage, defaultText string, value size) cli.Flag {
	flag := sizeFlag(name, usage, defaultText, value).(*cli.GenericFlag)
	flag.Category = category
	return flag
}

// chosenTraffic reads the flags. The library checks their ranges.
func chosenTraffic(c *cli.Context) (roce.Traffic, error) {
	t := roce.DefaultTraffic()
	var err error
	fail := func(flag string, cause error) {
		if cause != nil && err == nil {
			err = fmt.Errorf("--%s %s: %w", flag, c.String(flag), cause)
		}
	}
	word := func(flag string) uint32 {
		if c.Uint64(flag) > math.MaxUint32 {
			fail(flag, fmt.Errorf("too large"))
		}
		return uint32(c.Uint64(flag))
	}
	end := func(name, qp string) roce.End {
		ip, ipErr := netip.ParseAddr(c.String(name))
		mac, macErr := net.ParseMAC(c.String(name + "-mac"))
		fail(name, ipErr)
		fail(name+"-mac", macErr)
		return roce.End{MAC: mac, IP: ip, QP: word(qp)}
	}
	t.Source, t.Destination = end("source", "source-qp"), end("destination", "qp")
	t.Messages, t.MTU, t.Rate, t.LinkSpeed = c.Int64("messages"), int(sizeOf(c, "mtu")), c.Float64("rate"), c.Float64("link-speed")
	t.QueuePairs, t.PSN, t.Address, t.RKey = c.Int("queue-pairs"), word("psn"), c.Uint64("address"), word("rkey")
	t.Loss, t.Marking, t.Seed = c.Float64("loss")/100, c.Float64("ecn")/100, c.Uint64("seed")
	t.Pauses, t.PauseTime, t.Priority, t.VLANs = c.Int64("pauses"), c.Duration("pause-time"), c.Int("priority"), c.IntSlice("vlan")
	if t.DSCP = 8*t.Priority + 2; c.IsSet("dscp") {
		t.DSCP = c.Int("dscp")
	}

	transport, operation, sizes := "rc", "write", "16k"
	if c.Bool("nvqlink") {
		transport, sizes = "uc", "256"
	}
	if t.Transport = roce.Transport(strings.ToUpper(cmp.Or(c.String("transport"), transport))); t.Transport == roce.UD {
		operation, sizes = "send", "256"
	}
	operation, t.Immediate = strings.CutSuffix(cmp.Or(c.String("op"), operation), "-imm")
	operation, t.Invalidate = strings.CutSuffix(operation, "-inv")
	t.Operation, t.Sizes = roce.Operation(operation), nil
	var largest size = 1
	for text := range strings.SplitSeq(cmp.Or(c.String("size"), sizes), ",") {
		var s size
		fail("size", s.Set(strings.TrimSpace(text)))
		t.Sizes, largest = append(t.Sizes, int64(s)), max(largest, s)
	}
	if c.Bool("nvqlink") {
		t.Ring = &roce.Ring{Slots: c.Int("slots"), Function: c.String("function"), SlotSize: cmp.Or(sizeOf(c, "slot-size"), 1<<bits.Len64(uint64(largest-1)))}
	}
	for _, flag := range []string{"slots", "slot-size", "function"} {
		if c.IsSet(flag) && t.Ring == nil {
			return t, fmt.Errorf("--%s needs --nvqlink", flag)
		}
	}
	if c.IsSet("pause-time") && !c.IsSet("pauses") {
		t.Pauses = 1
	}
	return t, cmp.Or(err, t.Check())
}

func roceGenerate(c *cli.Context) error {
	path := cmp.Or(c.String("output"), c.Args().First())
	if path == "" || c.NArg() > 1 || c.NArg() == 1 && c.IsSet("output") {
		return usagef("name one file to write, or - for standard output")
	}
	traffic, err := chosenTraffic(c)
	if err != nil {
		return usageError{err}
	}
	traffic.PcapNG = strings.HasSuffix(strings.ToLower(path), ".pcapng")

	var made *roce.Generated
	generate := func(w io.Writer) (err error) {
		made, err = roce.Generate(c.Context, w, traffic)
		return err
	}
	report := c.App.Writer
	if path == "-" || isSpecial(path) {
		report = c.App.ErrWriter
	}
	if path == "-" {
		err = generate(c.App.Writer)
	} else {
		err = writeOutput(path, generate)
	}
	if err != nil {
		return err
	}
	return printGenerated(report, made, c.Bool("json"))
}

func printGenerated(out io.Writer, made *roce.Generated, asJSON bool) error {
	if asJSON {
		return writeJSON(out, made)
	}
	_, err := fmt.Fprintf(out, `Frames         %d in %s: %d RoCE, %d pause
Gaps           %d, %d missing in all
Retransmitted  %d
NAKs           %d
ECN marks      %d, %d CNPs
Time paused    %s
`, made.Frames, captureTime(&made.Seconds), made.Packets, made.PauseFrames, made.Gaps, made.Missing, made.Retransmitted, made.NAKs,
		made.ECNMarked, made.CNPs, captureTime(&made.PausedSeconds))
	return err
}
