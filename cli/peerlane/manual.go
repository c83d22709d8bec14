package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/urfave/cli/v2"
)

// manualCommand serves `make install`. It writes peerlane.1, and a page for each
// command, into a directory. The library's own generator leaves out arguments
// and descriptions.
func manualCommand() *cli.Command {
	return &cli.Command{
		Name: "__manual", Hidden: true,
		Action: func(c *cli.Context) error {
			if c.NArg() != 1 {
				return usagef("name a directory")
			}
			pages := map[string]string{"peerlane": overviewPage(c.App)}
			for _, command := range commandsWithPages(c.App) {
				pages["peerlane-"+command.Name] = commandPage(c.App, command)
			}
			for name, page := range pages {
				if err := os.WriteFile(filepath.Join(c.Args().First(), name+".1"), []byte(page), 0o644); err != nil {
					return err
				}
			}
			return nil
		},
	}
}

func commandsWithPages(app *cli.App) (commands []*cli.Command) {
	for _, command := range app.VisibleCommands() {
		if command.Name != "help" {
			commands = append(commands, command)
		}
	}
	return commands
}

// roff keeps text from being read as markup, and its hyphens and quotes fit to paste into a shell.
var roff = strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, "`", `\(ga`, "\n.", "\n\\&.").Replace

func pageHeading(app *cli.App, name, usage string) string {
	return fmt.Sprintf(".TH %s 1 \"\" \"peerlane %s\" \"User Commands\"\n.nh\n.SH NAME\n%s \\- %s\n",
		strings.ToUpper(name), app.Version, roff(name), roff(usage))
}

func overviewPage(app *cli.App) string {
	var page strings.Builder
	page.WriteString(pageHeading(app, "peerlane", app.Usage) + overviewStart)
	for _, command := range commandsWithPages(app) {
		fmt.Fprintf(&page, ".TP\n.BR peerlane\\-%s (1)\n%s\n", roff(command.Name), roff(command.Usage))
	}
	return page.String() + overviewEnd
}

// commandPage gives each subcommand a section of its own.
func commandPage(app *cli.App, top *cli.Command) string {
	var synopsis, sections strings.Builder
	var describe func(name, heading string, command *cli.Command)
	describe = func(name, heading string, command *cli.Command) {
		fmt.Fprintf(&sections, ".SH %s\n%s.\n", heading, roff(strings.ToUpper(command.Usage[:1])+command.Usage[1:]))
		if command.Description != "" {
			fmt.Fprintf(&sections, ".PP%s\n", roff("\n"+command.Description))
		}
		for _, flag := range command.VisibleFlags() {
			names, usage, _ := strings.Cut(flag.String(), "\t")
			fmt.Fprintf(&sections, ".TP\n.B %s\n\\&%s\n", roff(names), roff(usage))
		}
		if len(command.Subcommands) == 0 {
			fmt.Fprintf(&synopsis, ".B %s\n%s\n.br\n", roff(name), roff(strings.TrimSpace("[OPTIONS] "+command.ArgsUsage)))
		}
		for _, sub := range command.VisibleCommands() {
			describe(name+" "+sub.Name, roff(strings.ToUpper(name+" "+sub.Name)), sub)
		}
	}
	describe("peerlane "+top.Name, "DESCRIPTION", top)
	return pageHeading(app, "peerlane-"+top.Name, top.Usage) + ".SH SYNOPSIS\n" + synopsis.String() + sections.String() +
		".SH SEE ALSO\n.BR peerlane (1)\n"
}

const overviewStart = `.SH SYNOPSIS
.B peerlane
COMMAND [OPTIONS] [ARGUMENTS]
.br
.B peerlane
.BR \-\-help " | " \-\-version
.SH DESCRIPTION
peerlane makes drives and NICs read and write GPU memory, and says which way every byte went, and why.
.PP
Every command takes
.B \-\-json
and
.BR \-\-help .
Options come before arguments.
Sizes take suffixes (4k, 1M, 2GiB), all powers of 1024.
.SH COMMANDS
`

const overviewEnd = `.SH EXIT STATUS
.TP
.B 0
done
.TP
.B 1
failed
.TP
.B 2
wrong usage
.TP
.B 3
peer-to-peer was required and is not possible
.TP
.B 4
doctor could not judge the machine from its report
.SH ENVIRONMENT
.TP
.B PEERLANE_ROUTE
auto, p2p or staged: the policy where
.B \-\-route
names none.
.TP
.B PEERLANE_P2P_WRITES
1 lets writes go peer-to-peer under the policy auto.
.TP
.B PEERLANE_TRY_UNLISTED
1 admits paths that the topology rules cannot vouch for.
.TP
.B ` + tokenVariable + `
The secret that both ends of an RDMA connection share.
.SH FILES
.TP
.I /dev/peerlane
The kernel module's device, which is open to the group peerlane.
.SH SEE ALSO
.BR peerlane (3),
and the full manual in
.IR share/doc/peerlane ,
under /usr or the prefix of the installation.
`
