package main

import (
	"fmt"
	"os/user"
	"strconv"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane/gpu"
	"github.com/peerlane/peerlane/internal/display"
	"github.com/peerlane/peerlane/p2p"
)

func pinsCommand() *cli.Command {
	return &cli.Command{
		Name:   "pins",
		Usage:  "show who holds GPU memory pinned (root sees every user's pins)",
		Action: pins,
	}
}

type pinRow struct {
	ID          uint64      `json:"id"`
	GPU         p2p.Address `json:"gpu"`
	PID         *int        `json:"pid"`
	UID         int         `json:"uid"`
	Command     string      `json:"command"`
	Bytes       int64       `json:"bytes"`
	WindowBytes int64       `json:"window_bytes"`
	State       string      `json:"state"`
}

func pins(c *cli.Context) error {
	if c.Args().Present() {
		return usagef("pins takes no arguments")
	}
	module, err := gpu.OpenModule()
	if err != nil {
		return err
	}
	defer module.Close()
	records, err := module.Pins()
	if err != nil {
		return err
	}
	rows := make([]pinRow, len(records))
	for i, p := range records {
		rows[i] = pinRow{ID: p.ID, GPU: p.GPU, UID: p.UID, Command: p.Command, Bytes: p.Bytes, WindowBytes: p.WindowBytes, State: "live"}
		if p.PID != 0 {
			rows[i].PID = &p.PID
		}
		if p.Draining {
			rows[i].State = "draining"
		}
	}
	if c.Bool("json") {
		return printJSON(c, map[string]any{"pins": rows})
	}
	if len(rows) == 0 {
		_, err := fmt.Fprintln(c.App.Writer, "no pins")
		return err
	}

	table := display.NewTable("ID", "GPU", "USER", "PID", "COMMAND", "SIZE", "WINDOWS", "STATE")
	for _, row := range rows {
		owner, pid := strconv.Itoa(row.UID), "-"
		if u, err := user.LookupId(owner); err == nil {
			owner = u.Username
		}
		if row.PID != nil {
			pid = strconv.Itoa(*row.PID)
		}
		table.Add(row.ID, row.GPU, owner, pid, row.Command, display.Size(row.Bytes), display.Size(row.WindowBytes), row.State)
	}
	_, err = fmt.Fprint(c.App.Writer, table)
	return err
}
