package display

import (
	"bytes"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/jedib0t/go-pretty/v6/table"
	"github.com/jedib0t/go-pretty/v6/text"
)

// Table aligns columns, and makes every cell [Printable]. With no rows it shows
// nothing, not even its heading.
type Table struct {
	Heading []any
	Rows    [][]any
	// Right lists the columns, from 0, that are aligned to the right.
	Right []int
}

// NewTable returns a table with a heading, or with none.
func NewTable(heading ...any) *Table { return &Table{Heading: heading} }

// Add appends a row.
func (t *Table) Add(cells ...any) { t.Rows = append(t.Rows, cells) }

// Extend appends a cell to the last row.
func (t *Table) Extend(cell any) { t.Rows[len(t.Rows)-1] = append(t.Rows[len(t.Rows)-1], cell) }

// String returns whole lines, with two spaces between columns.
func (t *Table) String() string {
	if len(t.Rows) == 0 {
		return ""
	}
	var out strings.Builder
	Align(&out, t.Right, func(yield func([]string) bool) {
		if len(t.Heading) > 0 && !yield(texts(t.Heading)) {
			return
		}
		for _, cells := range t.Rows {
			if !yield(texts(cells)) {
				return
			}
		}
	})
	return out.String()
}

// Align writes rows as a Table does, but keeps none: it goes through them once to
// measure, and once to write. It stops at the first error.
func Align(w io.Writer, right []int, rows iter.Seq[[]string]) error {
	var widths []int
	for cells := range rows {
		for i, cell := range cells {
			if i == len(widths) {
				widths = append(widths, 0)
			}
			widths[i] = max(widths[i], width(Printable(cell)))
		}
	}
	var line []byte
	for cells := range rows {
		line = line[:0]
		for i, cell := range cells {
			cell = Printable(cell)
			before, after := "", strings.Repeat(" ", widths[i]-width(cell))
			if slices.Contains(right, i) {
				before, after = after, before
			}
			line = append(append(append(append(line, before...), cell...), after...), "  "...)
		}
		if _, err := w.Write(append(bytes.TrimRight(line, " "), '\n')); err != nil {
			return err
		}
	}
	return nil
}

// width returns the columns that printable text takes on a terminal.
func width(cell string) int {
	if utf8.RuneCountInString(cell) == len(cell) {
		return len(cell)
	}
	return text.StringWidthWithoutEscSequences(cell)
}

// Markdown returns whole lines. Markup in a cell stays markup.
func (t *Table) Markdown() string {
	if len(t.Rows) == 0 {
		return ""
	}
	w := table.NewWriter()
	w.SetStyle(table.Style{})
	w.SuppressTrailingSpaces()
	var columns []table.ColumnConfig
	for _, column := range t.Right {
		columns = append(columns, table.ColumnConfig{Number: column + 1, Align: text.AlignRight, AlignHeader: text.AlignRight})
	}
	w.SetColumnConfigs(columns)
	if len(t.Heading) > 0 {
		w.AppendHeader(printableRow(t.Heading))
	}
	for _, cells := range t.Rows {
		w.AppendRow(printableRow(cells))
	}
	return w.RenderMarkdown() + "\n"
}

func texts(cells []any) []string {
	row := make([]string, len(cells))
	for i, cell := range cells {
		row[i] = fmt.Sprint(cell)
	}
	return row
}

func printableRow(cells []any) table.Row {
	row := make(table.Row, len(cells))
	for i, cell := range cells {
		row[i] = Printable(fmt.Sprint(cell))
	}
	return row
}
