package main

import (
	"bufio"
	"fmt"
	"io"
	"slices"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/internal/display"
	"github.com/peerlane/peerlane/rdma"
)

// peerReport is what send and recv print. Its own routes are those between this
// end's memory and its NIC.
type peerReport struct {
	transferReport
	SHA256              *string           `json:"sha256"`
	GPU                 *int              `json:"gpu"`
	Peer                string            `json:"peer"`
	Path                rdma.Path         `json:"path"`
	QueuePairs          int               `json:"queue_pairs"`
	Registration        peerlane.Means    `json:"registration"`
	RegistrationReasons []peerlane.Reason `json:"registration_reasons"`
	Load                *savedFile        `json:"load,omitempty"`
	Receiver            *receipt          `json:"receiver,omitempty"`
	Save                *savedFile        `json:"save,omitempty"`
}

func newPeerReport(peer string, conn *peerlane.Conn, region *peerlane.Region, buffer *peerlane.Buffer) *peerReport {
	r := &peerReport{
		Peer: peer, Path: conn.Path(), QueuePairs: conn.QueuePairs(),
		Registration: region.Means(), RegistrationReasons: append([]peerlane.Reason{}, region.Reasons()...),
	}
	if ordinal := buffer.GPU(); ordinal >= 0 {
		r.GPU = &ordinal
	}
	return r
}

// hash hashes the buffer if either end has asked for that.
func (r *peerReport) hash(c *cli.Context, buffer *peerlane.Buffer, terms offer) error {
	if !terms.SHA256 {
		return nil
	}
	held := loadReport{transferReport: r.transferReport, Files: []loadedFile{{Bytes: r.Bytes}}}
	err := held.hash(c, buffer)
	r.SHA256 = held.SHA256
	return err
}

func memoryName(gpu *int) string {
	if gpu == nil {
		return "host memory"
	}
	return fmt.Sprintf("GPU %d", *gpu)
}

// printPath shows a connection's end, and those of its reasons that have not been shown.
func printPath(out io.Writer, path rdma.Path, queuePairs int, means peerlane.Means, reasons []peerlane.Reason, shown []string) {
	address := fmt.Sprintf("GID %d (%s)", path.GIDIndex, path.GID)
	if !path.Ethernet {
		address = fmt.Sprint("LID ", path.LID)
	}
	fmt.Fprintf(out, "%s port %d, %s, MTU %d, queue pairs %d, registration %s\n", display.Printable(path.NIC), path.Port, address, path.MTU, queuePairs, means)
	for _, reason := range reasons {
		if !slices.Contains(shown, reason.Text) {
			fmt.Fprintf(out, "    %s\n", display.Printable(reason.Text))
		}
	}
}

func (r *peerReport) print(c *cli.Context, verb, toMemory, toPeer string) error {
	if c.Bool("json") {
		return printJSON(c, r)
	}
	out := bufio.NewWriter(c.App.Writer)
	if r.Load != nil {
		r.Load.print(out, "loaded", "into "+memoryName(r.GPU))
	}
	r.transferReport.print(out, verb, fmt.Sprintf("%s %s %s %s", toMemory, memoryName(r.GPU), toPeer, r.Peer))
	printPath(out, r.Path, r.QueuePairs, r.Registration, r.RegistrationReasons, r.Reasons)
	if r.Save != nil {
		r.Save.print(out, "saved", "to "+display.Printable(r.Save.Path))
	}
	if got := r.Receiver; got != nil {
		fmt.Fprintf(out, "the receiver has %sall of it, registration %s\n", map[bool]string{true: "saved "}[got.Saved], display.Printable(string(got.Registration)))
	}
	if r.SHA256 != nil {
		fmt.Fprintf(out, "%s  at both ends\n", *r.SHA256)
	}
	return out.Flush()
}
