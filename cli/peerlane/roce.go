package main

import "github.com/urfave/cli/v2"

func roceCommand() *cli.Command {
	return &cli.Command{
		Name:        "roce",
		Usage:       "see what the RoCE fabric is doing",
		Subcommands: []*cli.Command{roceStatusCommand(), roceDecodeCommand(), roceGenerateCommand()},
	}
}
