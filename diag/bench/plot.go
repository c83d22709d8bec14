package bench

import (
	"bytes"
	"cmp"
	"fmt"
	"html"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/internal/display"
)

const (
	plotWidth   = 1020.0
	plotMargin  = 20.0
	panelWidth  = 420.0
	panelHeight = 260.0
	panelTop    = 96.0
	noteHeight  = 17.0
)

// noteLine matches as much text as fits the width, in whole words if it can.
var noteLine = regexp.MustCompile(`.{1,140}(?: |$)|.{140}`)

// Each route has a shape too, for readers who cannot tell the colours apart.
var routeStyles = map[peerlane.Route]struct{ ink, mark string }{
	peerlane.Direct: {"#00785a", "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0"},
	peerlane.Relay:  {"#0072b2", "m-4-4h8v8h-8z"},
	peerlane.Staged: {"#d55e00", "m0-5l5 9h-10z"},
	peerlane.Host:   {"#555555", "m0-5l5 5l-5 5l-5-5z"},
}

// plot is an SVG picture of a sweep.
type plot struct {
	bytes.Buffer
	points []Point          // by rising block size
	routes []peerlane.Route // those that ran
	blocks []int64          // rising
}

// Plot returns an SVG picture of what [Sweep] measured with these options: speed
// and CPU cost against block size, above the [Notes].
func Plot(o Options, points []Point) []byte {
	p := &plot{points: slices.SortedStableFunc(slices.Values(points), func(a, b Point) int { return cmp.Compare(a.Block, b.Block) })}
	for _, point := range points {
		if p.blocks = append(p.blocks, point.Block); point.Result != nil {
			p.routes = append(p.routes, point.Route)
		}
	}
	slices.Sort(p.blocks)
	p.routes, p.blocks = slices.Compact(p.routes), slices.Compact(p.blocks)
	var notes []string
	for _, note := range append([]string{display.Printable(strings.Join(o.Paths, ", "))}, Notes(points)...) {
		notes = append(notes, noteLine.FindAllString(note, -1)...)
	}

	notesTop := panelTop + panelHeight + 66
	fmt.Fprintf(p, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]g" height="%[2]g" viewBox="0 0 %[1]g %[2]g" font-family="sans-serif" font-size="12" fill="#1b1b1b">
<rect width="100%%" height="100%%" fill="white"/>
`, plotWidth, notesTop+noteHeight*float64(len(notes)))
	p.label(plotMargin, 30, `font-size="16" font-weight="bold"`, "peerlane: "+o.Workload()+fmt.Sprint(" at depth ", cmp.Or(o.Depth, defaultDepth)))
	for i, route := range p.routes {
		x := plotMargin + 6 + 90*float64(i)
		p.mark(x, 50, route)
		p.label(x+12, 54, "", string(route))
	}
	p.panel(70, "GB/s", true, func(r *Result) float64 { return r.BytesPerSecond / 1e9 })
	p.panel(plotWidth-plotMargin-panelWidth, "CPU seconds per GiB", false, func(r *Result) float64 { return r.CPUSecondsPerGiB })
	for i, note := range notes {
		p.label(plotMargin, notesTop+noteHeight*float64(i), `fill="#5f6368"`, note)
	}
	p.WriteString("</svg>\n")
	return p.Bytes()
}

func (p *plot) label(x, y float64, attributes, text string) {
	fmt.Fprintf(p, `<text x="%.1f" y="%.1f" %s>%s</text>`+"\n", x, y, attributes, html.EscapeString(text))
}

func (p *plot) mark(x, y float64, route peerlane.Route) {
	fmt.Fprintf(p, `<path d="M%.1f %.1f%s" fill="%s"/>`+"\n", x, y, routeStyles[route].mark, routeStyles[route].ink)
}

// panel draws one value against the block size, which is on a log scale.
func (p *plot) panel(left float64, title string, withLimits bool, value func(*Result) float64) {
	highest, limits := 1e-9, map[peerlane.Route]float64{}
	for _, point := range p.points {
		if r := point.Result; r != nil {
			if withLimits && r.LimitBytesPerSecond != nil {
				limits[point.Route] = *r.LimitBytesPerSecond / 1e9
			}
			highest = max(highest, value(r), limits[point.Route])
		}
	}
	step := gridStep(highest)
	steps := math.Ceil(highest / step)
	y := func(v float64) float64 { return panelTop + panelHeight*(1-v/(steps*step)) }
	x := func(block int64) float64 {
		if len(p.blocks) == 1 {
			return left + panelWidth/2
		}
		first, last := float64(p.blocks[0]), float64(p.blocks[len(p.blocks)-1])
		return left + 24 + (panelWidth-48)*math.Log(float64(block)/first)/math.Log(last/first)
	}

	if len(limits) > 0 {
		title += " (dashed: the path's limit)"
	}
	p.label(left, panelTop-12, `font-weight="bold"`, title)
	for i := 0.0; i <= steps; i++ {
		fmt.Fprintf(p, `<path d="M%g %.1fh%g" stroke="#dddddd"/>`+"\n", left, y(i*step), panelWidth)
		p.label(left-8, y(i*step)+4, `text-anchor="end"`, display.ThreeDigits(i*step))
	}
	free := 0.0
	for _, block := range p.blocks {
		if x(block) >= free {
			p.label(x(block), panelTop+panelHeight+20, `text-anchor="middle"`, display.Size(block))
			free = x(block) + 54
		}
	}
	p.label(left+panelWidth/2, panelTop+panelHeight+40, `text-anchor="middle"`, "block size")

	for _, route := range p.routes {
		ink := routeStyles[route].ink
		if limit, ok := limits[route]; ok {
			fmt.Fprintf(p, `<path d="M%g %.1fh%g" stroke="%s" stroke-dasharray="6 4"/>`+"\n", left, y(limit), panelWidth, ink)
		}
		var line strings.Builder
		for _, point := range p.points {
			if point.Route == route && point.Result != nil {
				fmt.Fprintf(&line, "%.1f,%.1f ", x(point.Block), y(value(point.Result)))
				p.mark(x(point.Block), y(value(point.Result)), route)
			}
		}
		fmt.Fprintf(p, `<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/>`+"\n", &line, ink)
	}
}

// gridStep returns a round number that reaches highest in at most six steps.
func gridStep(highest float64) float64 {
	unit := math.Pow(10, math.Floor(math.Log10(highest/6)))
	for _, factor := range []float64{1, 2, 5} {
		if highest <= 6*factor*unit {
			return factor * unit
		}
	}
	return 10 * unit
}
