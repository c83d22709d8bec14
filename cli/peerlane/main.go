// Command peerlane moves data between NVMe drives or RDMA NICs and GPU memory,
// and explains the path that it takes.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/diag/bench"
	"github.com/peerlane/peerlane/internal/display"
)

const (
	exitFailed       = 1
	exitUsage        = 2
	exitNoPeerToPeer = 3
	exitUndecided    = 4
)

// commands lists the subcommands in the order of the help text.
func commands() []*cli.Command {
	return []*cli.Command{loadCommand(), pinsCommand(),
		sendCommand(), recvCommand(),
		topoCommand(),
		doctorCommand(),
		roceCommand(),
		benchCommand(),
		certifyCommand(),
	}
}

// Without the usual -v, which people type for "verbose".
func init() {
	cli.VersionFlag = &cli.BoolFlag{Name: "version", Usage: "print the version", DisableDefaultText: true}
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	// The first signal asks for an orderly stop; a second one kills.
	context.AfterFunc(ctx, stop)
	os.Exit(run(ctx, os.Args, os.Stdout, os.Stderr))
}

// run executes one command line and returns its exit status.
func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	app := &cli.App{
		Name:                      "peerlane",
		Usage:                     "move data between NVMe drives or RDMA NICs and GPU memory",
		Version:                   peerlane.Version(),
		Commands:                  commands(),
		Writer:                    stdout,
		ErrWriter:                 stderr,
		DisableSliceFlagSeparator: true,
		OnUsageError:              onUsageError,
		ExitErrHandler:            func(*cli.Context, error) {},
		Action:                    noSuchCommand,
	}
	prepare(app.Commands)
	app.Commands = append(app.Commands, completeCommand(), manualCommand())

	err := app.RunContext(ctx, args)
	if err == nil {
		return 0
	}
	if errors.Is(err, context.Canceled) {
		err = errors.New("interrupted")
	}
	if !errors.Is(err, errReported) {
		fmt.Fprintln(stderr, "peerlane:", display.Printable(err.Error()))
	}
	return exitStatus(err)
}

// prepare gives every command what all of them share.
func prepare(commands []*cli.Command) {
	for _, command := range commands {
		command.OnUsageError = onUsageError
		command.HideHelpCommand = true
		if len(command.Subcommands) > 0 {
			command.Action = noSuchCommand
			prepare(command.Subcommands)
			continue
		}
		command.Flags = append(command.Flags, &cli.BoolFlag{Name: "json", Usage: "print JSON", DisableDefaultText: true})
		command.Before = refuseLateFlags
	}
}

func noSuchCommand(c *cli.Context) error {
	if c.Args().Present() {
		return usagef("no command %q; see %s --help", c.Args().First(), c.Command.HelpName)
	}
	return usagef("name a command; see %s --help", c.Command.HelpName)
}

// refuseLateFlags catches a flag after an argument, which the parser would
// pass on as a file name.
func refuseLateFlags(c *cli.Context) error {
	for _, arg := range c.Args().Tail() {
		if _, err := os.Lstat(arg); err != nil && len(arg) > 1 && strings.HasPrefix(arg, "-") {
			return usagef("%s must come before %s", arg, c.Args().First())
		}
	}
	return nil
}

// errReported fails a command whose output has already said why.
var errReported = errors.New("failed")

// errUndecided ends a doctor whose output has said that it cannot judge.
var errUndecided = fmt.Errorf("undecided: %w", errReported)

type usageError struct{ error }

func usagef(format string, args ...any) error {
	return usageError{fmt.Errorf(format, args...)}
}

func onUsageError(_ *cli.Context, err error, _ bool) error { return usageError{err} }

func exitStatus(err error) int {
	var unknownTopic cli.ExitCoder
	if errors.As(err, new(usageError)) || errors.As(err, &unknownTopic) || errors.Is(err, bench.ErrOptions) {
		return exitUsage
	}
	if errors.Is(err, peerlane.ErrNoPeerToPeer) {
		return exitNoPeerToPeer
	}
	if errors.Is(err, errUndecided) {
		return exitUndecided
	}
	return exitFailed
}
