package report

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// A gpuMatrix is the table of nvidia-smi topo -m.
type gpuMatrix struct {
	// columns names the GPUs and then the NICs.
	columns []string
	gpus    int
	// rows holds those of the GPUs' rows that are whole. The NICs' add nothing.
	rows []matrixRow
	// legend maps "NIC0" to "mlx5_0".
	legend map[string]string
	// several says that another, different matrix follows.
	several bool
}

type matrixRow struct {
	cells []string
	cpus  []int
	node  int
}

const (
	// maxColumns and maxMatrixText are several times what nvidia-smi can print.
	maxColumns    = 1024
	maxMatrixText = 1 << 20
	// mostNVLinks is as many as any GPU has.
	mostNVLinks = 18
)

var (
	matrixHeading = regexp.MustCompile(`GPU\d+[\s|]+(GPU\d|NIC\d|mlx\d|CPU Affinity)`)
	gpuColumn     = regexp.MustCompile(`^GPU\d{1,4}$`)
	nicColumn     = regexp.MustCompile(`^(NIC\d+|[a-z]\w*\d\w*)$`)
	matrixCell    = regexp.MustCompile(`^(X|PIX|PXB|PHB|NODE|SYS|SOC|C2C|NV\d{1,3})$`)
)

var statedDistances = []p2p.Distance{p2p.PIX, p2p.PXB, p2p.PHB, p2p.NODE, p2p.SYS}

// findGPUMatrix returns the first matrix in a text, or nil.
func findGPUMatrix(text string) (first *gpuMatrix) {
	const tries = 32
	for range tries {
		at := matrixHeading.FindStringIndex(text)
		if at == nil {
			break
		}
		text = text[at[0]:]
		switch m := parseGPUMatrix(text[:min(len(text), maxMatrixText)]); {
		case m == nil:
		case first == nil:
			first = m
		case !slices.EqualFunc(m.rows, first.rows, func(a, b matrixRow) bool { return slices.Equal(a.cells, b.cells) }):
			first.several = true
		}
		_, text, _ = strings.Cut(text, "\n")
	}
	return first
}

// parseGPUMatrix goes by words alone, because terminals fold the long lines and
// web pages join them.
func parseGPUMatrix(text string) *gpuMatrix {
	words := strings.FieldsFunc(text, func(r rune) bool { return r <= ' ' || r == '|' || r == '>' })
	m := &gpuMatrix{legend: map[string]string{}}
	for _, word := range words[:min(len(words), maxColumns)] {
		if slices.Contains(m.columns, word) {
			break
		} else if gpuColumn.MatchString(word) && m.gpus == len(m.columns) {
			m.gpus++
		} else if !nicColumn.MatchString(word) {
			break
		}
		m.columns = append(m.columns, word)
	}
	words = words[len(m.columns):]
	n := len(m.columns)
	for i, label := range m.columns[:m.gpus] {
		// The affinities, their headings or a table's rule may lie between.
		at := slices.Index(words[:min(len(words), n+16)], label)
		if at < 0 || len(words) < at+1+n {
			break
		}
		row := matrixRow{cells: words[at+1 : at+1+n], node: p2p.NoNode}
		words = words[at+1+n:]
		// "NV1" at the very end may be the stump of "NV12".
		if row.cells[i] != "X" || len(words) == 0 && i < m.gpus-1 || slices.ContainsFunc(row.cells, func(cell string) bool { return !matrixCell.MatchString(cell) }) {
			break
		}
		if len(words) > 1 {
			if node, err := strconv.Atoi(words[1]); err == nil && node >= 0 && node < maxNodes {
				row.cpus, row.node = parseCPUList(words[0]), node
			}
		}
		m.rows = append(m.rows, row)
	}
	if len(m.rows) == 0 {
		return nil
	}
	for i := 1; i < len(words); i++ {
		if label, ok := strings.CutSuffix(words[i-1], ":"); ok && strings.HasPrefix(label, "NIC") && m.legend[label] == "" {
			m.legend[label] = clip(words[i])
		}
	}
	return m
}

// cell returns the entry for a GPU and another column, from whichever row has it.
func (m *gpuMatrix) cell(gpu, column int) string {
	if row := min(gpu, column); row < len(m.rows) {
		return m.rows[row].cells[max(gpu, column)]
	}
	return ""
}

// fabric returns a GPU's NVLinks. Through switches the matrix shows all of them to
// every peer, which then add up to more than a GPU has.
func (m *gpuMatrix) fabric(gpu int, all []*function) (links []p2p.FabricLink) {
	total, alike := 0, true
	for peer := range m.gpus {
		if number, ok := strings.CutPrefix(m.cell(gpu, peer), "NV"); ok && peer != gpu {
			count, _ := strconv.Atoi(number)
			links = append(links, p2p.FabricLink{Type: p2p.NVLink, Peer: &all[peer].Address, Count: count})
			total, alike = total+count, alike && count == links[0].Count
		}
	}
	if total > mostNVLinks && alike && len(links) == m.gpus-1 {
		return []p2p.FabricLink{{Type: p2p.NVLink, Count: links[0].Count}}
	}
	return links
}

// nvidiaGPUs returns them in address order, which is nvidia-smi's.
func (d *draft) nvidiaGPUs() []*function {
	return slices.DeleteFunc(d.sorted(), func(f *function) bool { return f.kind() != p2p.GPU || f.Vendor != vendorNVIDIA && f.Vendor != 0 })
}

// applyMatrix adds NVLinks and NUMA nodes to the GPUs of other reports. With no
// other report, the matrix's own labels stand for the devices.
func (d *draft) applyMatrix() {
	m := d.matrix
	if d.matrix = nil; m == nil {
		return
	}
	if len(m.rows) < m.gpus {
		d.warn("The matrix of nvidia-smi is cut off or damaged in the row of %s; whatever followed is missing.", m.columns[len(m.rows)])
	}
	if m.several {
		d.warn("The report holds several matrices of nvidia-smi; the first was used.")
	}
	if len(d.functions) == 0 {
		d.addMatrixDevices(m)
	}
	gpus := d.nvidiaGPUs()
	if len(gpus) != m.gpus {
		d.warn("The matrix of nvidia-smi was left out: it has %d GPUs, and the rest of the report has %d.", m.gpus, len(gpus))
		return
	}
	for i, f := range gpus {
		found := p2p.Device{NUMA: p2p.NoNode, Fabric: m.fabric(i, gpus)}
		if i < len(m.rows) {
			found.NUMA = m.rows[i].node
		}
		f.fill(found)
	}
}

func (d *draft) addMatrixDevices(m *gpuMatrix) {
	devices := make([]*function, len(m.columns))
	for i, column := range m.columns {
		if i < m.gpus {
			devices[i] = d.at(p2p.NamedAddress(p2p.GPU, uint16(i)))
			devices[i].Kind, devices[i].Vendor = p2p.GPU, vendorNVIDIA
			continue
		}
		// nvidia-smi lists only NICs that do RDMA.
		f := d.at(p2p.NamedAddress(p2p.NIC, uint16(i-m.gpus)))
		devices[i], f.Kind, f.RDMA, f.Name = f, p2p.NIC, true, m.legend[column]
		if !strings.HasPrefix(column, "NIC") {
			f.Name = clip(column)
		}
	}
	for i, row := range m.rows {
		devices[i].Distances = map[p2p.Address]p2p.Distance{}
		for j, f := range devices {
			distance := p2p.Distance(strings.Replace(row.cells[j], "SOC", "SYS", 1))
			if j <= i || !slices.Contains(statedDistances, distance) {
				continue
			}
			devices[i].Distances[f.Address] = distance
			if distance != p2p.SYS && f.Kind == p2p.NIC && f.NUMA == p2p.NoNode {
				f.NUMA = row.node
			}
		}
		d.addNode(row.node, row.cpus)
	}
	// A lone node would be taken for every NIC's, but the matrix shows only the GPUs' nodes.
	if len(d.Nodes) == 1 {
		d.Nodes = nil
	}
}
