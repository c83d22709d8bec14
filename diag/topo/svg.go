package topo

import (
	"bufio"
	"fmt"
	"html"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/peerlane/peerlane/p2p"
)

// The picture is set in a monospaced font, so that widths follow from lengths.
const (
	charWidth  = 7.3
	rowHeight  = 20.0
	indent     = 20.0
	margin     = 16.0
	cellWidth  = 48.0
	inkFault   = "#b3261e"
	inkFaint   = "#5f6368"
	inkDefault = "#1b1b1b"
)

// Every cell also says its verdict with a mark, for readers who cannot tell the
// colours apart.
var swatches = [...]struct{ fill, text string }{
	atSwitch:    {"#5cc184", "turns at a switch"},
	mayDetour:   {"#c9e8b5", "~ may detour"},
	detours:     {"#fbd06b", "^ detours"},
	acrossHost:  {"#dcebfa", "crosses the host bridge"},
	unsupported: {"#f6a9a0", "! unsupported"},
	unknown:     {"#e3e3e3", "? unknown"},
	overFabric:  {"#dccdf3", "NVLink, XGMI"},
}

var kindFills = map[p2p.Kind]string{p2p.GPU: "#2e6b30", p2p.NVMe: "#1f5fa8", p2p.NIC: "#8a5a00"}

type placedRow struct {
	*row
	x, y, parentY float64
}

// SVG returns what WriteSVG writes.
func (v *View) SVG() string { return written(v.WriteSVG) }

// WriteSVG draws the tree with, beside each device, its path to every GPU.
func (v *View) WriteSVG(w io.Writer) error {
	census := v.census()
	var rows []placedRow
	const top = margin + 3.5*rowHeight
	var place func(r *row, x, parentY float64)
	place = func(r *row, x, parentY float64) {
		y := top + float64(len(rows)+1)*rowHeight
		rows = append(rows, placedRow{r, x, y, parentY})
		for _, child := range r.children {
			place(child, x+indent, y)
		}
	}
	for _, r := range v.outline(census) {
		place(r, margin, 0)
	}

	var addressX, addressWidth, linkWidth float64
	for _, r := range rows {
		addressX = max(addressX, r.x+widthOf(r.label)+margin)
		addressWidth, linkWidth = max(addressWidth, widthOf(r.address)), max(linkWidth, widthOf(r.link))
	}
	linkX := addressX + addressWidth + margin
	gridX := linkX + linkWidth + margin
	detailX := gridX + float64(len(v.gpus))*cellWidth + margin

	var c canvas
	c.text(margin, margin+rowHeight/2, inkDefault, `font-weight="bold"`, "PCIe paths: "+v.headline())
	c.legend(margin + 2*rowHeight)
	for i, gpu := range v.gpus {
		c.text(gridX+(float64(i)+0.5)*cellWidth, top, inkDefault, `font-weight="bold" text-anchor="middle"`, v.name(gpu.Address))
	}
	for _, r := range rows {
		c.branch(r)
		c.text(addressX, r.y, inkFaint, "", r.address)
		c.text(linkX, r.y, inkDefault, "", r.link)
		x := detailX
		x += c.text(x, r.y, inkDefault, "", r.detail)
		x += c.text(x, r.y, inkFault, `font-weight="bold"`, strings.Join(r.faults, "; "))
		c.text(x, r.y, inkFaint, `font-style="italic"`, strings.Join(r.remarks, "; "))
	}

	y := top + float64(len(rows)+1)*rowHeight
	totals, obstacles := census.obstacles()
	for _, line := range slices.Concat([]string{totals}, obstacles, v.notes()) {
		y += rowHeight
		c.text(margin, y, inkDefault, "", line)
	}
	out := bufio.NewWriterSize(w, 1<<16)
	fmt.Fprintf(out, `<svg xmlns="http://www.w3.org/2000/svg" width="%.0[1]f" height="%.0[2]f" viewBox="0 0 %.0[1]f %.0[2]f" font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="12">
<rect width="100%%" height="100%%" fill="#fff"/>
%[3]s`, max(c.width, detailX)+margin, y+rowHeight/2+margin, c.String())
	// The cells are most of the picture and never widen it, so they go row by row.
	for _, r := range rows {
		if r.peer == nil {
			continue
		}
		var cells canvas
		for i, gpu := range v.gpus {
			v.drawCell(&cells, gridX+float64(i)*cellWidth, r.y, gpu, *r.peer)
		}
		out.WriteString(cells.String())
	}
	out.WriteString("</svg>\n")
	return out.Flush()
}

func (v *View) drawCell(c *canvas, x, y float64, gpu, peer p2p.Device) {
	text, shade := v.cell(gpu, peer)
	c.WriteString("<g>")
	if shade != itself {
		p := v.pair(gpu.Address, peer.Address)
		tip := fmt.Sprintf("%s to %s over PCIe: %s, GB/s %s. %s", v.name(p.A), v.name(p.B), verdict(p), rate(p), strings.Join(p.Reasons, " "))
		fmt.Fprintf(c, "<title>%s</title>", html.EscapeString(tip))
		c.box(x+1, y, cellWidth-2, swatches[shade].fill)
	}
	c.text(x+cellWidth/2, y, inkDefault, `text-anchor="middle"`, text)
	c.WriteString("</g>")
}

// A canvas collects elements and notes how far right they reach. Each y is the
// middle of a row.
type canvas struct {
	strings.Builder
	width float64
}

func widthOf(text string) float64 { return float64(utf8.RuneCountInString(text)) * charWidth }

// text returns the room taken, with a gap after it.
func (c *canvas) text(x, y float64, ink, style, text string) float64 {
	if text == "" {
		return 0
	}
	fmt.Fprintf(c, "<text x=\"%.0f\" y=\"%.0f\" fill=\"%s\" %s>%s</text>\n", x, y+4, ink, style, html.EscapeString(text))
	c.width = max(c.width, x+widthOf(text))
	return widthOf(text) + margin
}

func (c *canvas) box(x, y, width float64, fill string) {
	fmt.Fprintf(c, `<rect x="%.0f" y="%.0f" width="%.0f" height="%.0f" rx="3" fill="%s"/>`, x, y-rowHeight/2+1, width, rowHeight-2, fill)
}

func (c *canvas) legend(y float64) {
	x := margin
	for _, swatch := range swatches {
		c.box(x, y, rowHeight, swatch.fill)
		x += rowHeight + 6
		x += c.text(x, y, inkDefault, "", swatch.text)
	}
}

// branch draws a row's label and the line to its parent, red where it has a fault.
func (c *canvas) branch(r placedRow) {
	if r.parentY > 0 {
		x := r.x - indent + 8
		fmt.Fprintf(c, `<path d="M%.0f %.0fV%.0fH%.0f" fill="none" stroke="#9aa0a6"/>`, x, r.parentY+rowHeight/2-1, r.y, r.x)
		if len(r.faults) > 0 {
			fmt.Fprintf(c, `<path d="M%.0f %.0fH%.0f" stroke="%s" stroke-width="4"/>`, x, r.y, r.x, inkFault)
		}
	}
	ink, style := inkDefault, ""
	if r.peer != nil {
		c.box(r.x, r.y, widthOf(r.label)+8, kindFills[r.peer.Kind])
		ink = "#fff"
	}
	if r.peer != nil || r.parentY == 0 {
		style = `font-weight="bold"`
	}
	c.text(r.x+4, r.y, ink, style, r.label)
}
