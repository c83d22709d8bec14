package display

import (
	"fmt"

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
func (t *Table) String() string { return t.render(table.Writer.Render) }

// Markdown returns whole lines. Markup in a cell stays markup.
func (t *Table) Markdown() string { return t.render(table.Writer.RenderMarkdown) }

func (t *Table) render(form func(table.Writer) string) string {
	if len(t.Rows) == 0 {
		return ""
	}
	w := table.NewWriter()
	w.SetStyle(table.Style{Box: table.BoxStyle{PaddingRight: "  "}})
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
	return form(w) + "\n"
}

func printableRow(cells []any) table.Row {
	row := make(table.Row, len(cells))
	for i, cell := range cells {
		row[i] = Printable(fmt.Sprint(cell))
	}
	return row
}
