package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/internal/control"
)

func recvCommand() *cli.Command {
	return &cli.Command{
		Name:        "recv",
		Usage:       "receive one file from another machine into GPU memory, by RDMA",
		Description: "It waits for a `peerlane send` that knows the token. RDMA traffic is not encrypted.",
		Flags: append(append([]cli.Flag{listenFlag()}, peerFlags("the peer's, else 2")...), compareFlag(),
			sizeFlag("max-size", "refuse more than `N` bytes", "16G", 16<<30),
			&cli.StringFlag{Name: "save", Usage: "write what the GPU holds to `OUT`", TakesFile: true},
		),
		Action: recv,
	}
}

func recv(c *cli.Context) error {
	switch {
	case !c.IsSet("listen") || c.Args().Present():
		return usagef("say where to wait with --listen ADDR, and give no arguments")
	case c.IsSet("save") && c.String("save") == "":
		return usagef("--save needs a file name")
	}
	m, err := newMeeting(c, sendService, c.String("listen"))
	if err != nil {
		return err
	}
	defer m.manager.Close()
	var out *peerlane.File
	if c.IsSet("save") {
		if out, err = m.manager.Create(c.String("save"), 0o666); err != nil {
			return err
		}
		defer out.Close()
	}

	var report *peerReport
	err = m.converse(m.accept, func(conn *peerlane.Conn, peer string) error {
		terms, err := hearOffer(c, conn, m.options.Timeout)
		if err != nil {
			return err
		}
		buffer, err := allocate(c, m.manager, max(terms.Bytes, 1))
		if err != nil {
			return err
		}
		region, err := conn.Register(c.Context, buffer, nil)
		if err != nil {
			return err
		}
		if err := control.Tell(c.Context, conn, terms); err != nil {
			return err
		}
		report = newPeerReport(peer, conn, region, buffer)
		if err := report.receive(c, conn, region, terms.Bytes); err != nil {
			return err
		}
		// From here on the NIC cannot change what is hashed and saved.
		if err := region.Close(); err != nil {
			return err
		}
		if err := report.compare(c, conn, buffer, terms); err != nil {
			return err
		}
		if out != nil {
			if report.Save, err = save(c, m.manager, []peerlane.Request{{Buffer: buffer, Length: terms.Bytes}}, out); err != nil {
				return err
			}
		}
		// All is here. A sender that misses the receipt reports that itself.
		control.Tell(c.Context, conn, receipt{Bytes: report.Bytes, Routes: report.Routes, Registration: report.Registration, Saved: out != nil})
		return nil
	})
	if err != nil {
		return err
	}
	return report.print(c, "received", "into", "from")
}

// hearOffer returns the terms of the transfer, if they are acceptable.
func hearOffer(c *cli.Context, conn *peerlane.Conn, patience time.Duration) (terms offer, err error) {
	if err := control.HearWithin(c.Context, conn, patience, &terms); err != nil {
		return terms, err
	}
	if limit := sizeOf(c, "max-size"); terms.Bytes < 0 || terms.Bytes > limit {
		return terms, fmt.Errorf("refused %d bytes: the receiver's --max-size is %d", terms.Bytes, limit)
	}
	terms.SHA256 = terms.SHA256 || c.Bool("sha256")
	return terms, nil
}

func (r *peerReport) receive(c *cli.Context, conn *peerlane.Conn, region *peerlane.Region, total int64) error {
	advance, finish := progress(c.App.ErrWriter, "recv", total)
	defer finish()
	start := time.Now()
	var got peerlane.Summary
	for got.Bytes < total {
		result, err := conn.ReceiveRange(c.Context, peerlane.Range{Region: region, Offset: got.Bytes, Length: total - got.Bytes, Progress: bySteps(advance)})
		if err != nil {
			return err
		}
		got.Add(result)
	}
	r.transferReport = newTransferReport(got, time.Since(start))
	return nil
}

// compare holds what has arrived against the sender's digest.
func (r *peerReport) compare(c *cli.Context, conn *peerlane.Conn, buffer *peerlane.Buffer, terms offer) error {
	if err := r.hash(c, buffer, terms); err != nil {
		return err
	}
	var theirs digest
	switch err := control.Hear(c.Context, conn, &theirs); {
	case err != nil || !terms.SHA256:
		return err
	case theirs.SHA256 == nil:
		return errors.New("the sender gave no hash")
	case *theirs.SHA256 != *r.SHA256:
		return fmt.Errorf("the data changed on its way: its SHA-256 is %s at the sender and %s at the receiver", *theirs.SHA256, *r.SHA256)
	}
	return nil
}
