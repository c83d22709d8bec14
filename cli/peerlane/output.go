package main

import (
	"encoding/json"
	"io"
	"os"

	"github.com/urfave/cli/v2"

	"github.com/peerlane/peerlane/internal/pending"
)

func printJSON(c *cli.Context, value any) error { return writeJSON(c.App.Writer, value) }

func writeJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// isSpecial reports whether path is a pipe, a device or the like, which must be
// written to rather than replaced.
func isSpecial(path string) bool {
	info, err := os.Stat(path)
	return err == nil && !info.Mode().IsRegular()
}

// writeOutput leaves at path either all that write gives or, unless it is special, what was there.
func writeOutput(path string, write func(io.Writer) error) error {
	if isSpecial(path) {
		out, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		defer out.Close()
		return write(out)
	}
	out, err := pending.Create(path, 0o666)
	if err != nil {
		return err
	}
	defer out.Close()
	if err := write(out); err != nil {
		return err
	}
	return out.Publish()
}
