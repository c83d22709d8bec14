package main

import (
	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane/peer"
)

func recvCommand() *cli.Command {
	return &cli.Command{
		Name:        "recv",
		Usage:       "receive one file from another machine into GPU memory, by RDMA",
		Description: "It waits for a `peerlane send` that knows the token. RDMA traffic is not encrypted.",
		Flags: append(append([]cli.Flag{listenFlag()}, peerFlags("the peer's, else 2")...), compareFlag(),
			sizeFlag("max-size", "refuse more than `N` bytes", "16G", peer.DefaultMaxSize),
			&cli.StringFlag{Name: "save", Usage: "write what the GPU holds to `OUT`", TakesFile: true},
		),
		Action: suggestHost(recv),
	}
}

func recv(c *cli.Context) error {
	switch {
	case !c.IsSet("listen") || c.Args().Present():
		return usagef("say where to wait with --listen ADDR, and give no arguments")
	case c.IsSet("save") && c.String("save") == "":
		return usagef("--save needs a file name")
	}
	e, err := newEnd(c, peer.FileService, c.String("listen"))
	if err != nil {
		return err
	}
	defer e.manager.Close()
	bar := progressBar{out: c.App.ErrWriter}
	defer bar.clear()
	_, result, err := peer.Receive(c.Context, e.manager, e.accept, peer.ReceiveOptions{
		Options: peer.Options{Conn: e.options, SHA256: c.Bool("sha256"), Progress: bar.show},
		MaxSize: new(sizeOf(c, "max-size")), Save: c.String("save"),
	})
	if err != nil {
		return err
	}
	return printPeer(c, result, "received", "into", "from")
}
