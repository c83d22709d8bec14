package topo

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"math"

	"github.com/peerlane/peerlane/p2p"
)

// These types are the contract of topo --json. They stand apart from p2p's so
// that whatever could not be read comes out as null or "unknown".

type machineJSON struct {
	Guest        bool            `json:"guest"`
	Kernel       *string         `json:"kernel"`
	GPUDriver    *string         `json:"gpu_driver"`
	DriverKind   *p2p.DriverKind `json:"gpu_driver_kind"`
	Nodes        []nodeJSON      `json:"numa_nodes"`
	Devices      []deviceJSON    `json:"devices"`
	Bridges      []deviceJSON    `json:"bridges"`
	SoftwareRDMA []string        `json:"software_rdma"`
	Warnings     []string        `json:"warnings"`
	RootWouldAdd []string        `json:"root_would_add"`
}

type nodeJSON struct {
	ID   int     `json:"id"`
	CPUs *string `json:"cpus"`
}

type deviceJSON struct {
	Address      p2p.Address   `json:"address"`
	Kind         p2p.Kind      `json:"kind,omitempty"`
	Port         p2p.Port      `json:"port,omitempty"`
	Label        string        `json:"label,omitempty"`
	Name         *string       `json:"name"`
	Model        *string       `json:"model"`
	Driver       *string       `json:"driver"`
	Parent       *p2p.Address  `json:"parent"`
	RootBus      *string       `json:"root_bus"`
	NUMA         *int          `json:"numa_node"`
	Link         linkJSON      `json:"link"`
	MaxLink      linkJSON      `json:"max_link"`
	PossiblyIdle bool          `json:"possibly_idle"`
	ACSRedirects *bool         `json:"acs_redirects"`
	IOMMU        p2p.IOMMU     `json:"iommu,omitempty"`
	Fabric       []fabricJSON  `json:"fabric,omitempty"`
	BestDrives   []p2p.Address `json:"best_drives,omitzero"`
	BestNICs     []p2p.Address `json:"best_nics,omitzero"`
}

type linkJSON struct {
	GTps  *float64 `json:"gt_per_s"`
	Width *int     `json:"width"`
}

type fabricJSON struct {
	Type p2p.Fabric `json:"type"`
	// To is "cpu", "switch" or a GPU's address.
	To    string   `json:"to"`
	Count *int     `json:"count"`
	GBps  *float64 `json:"gb_per_s"`
}

type pairJSON struct {
	A           p2p.Address   `json:"a"`
	B           p2p.Address   `json:"b"`
	Distance    p2p.Distance  `json:"distance"`
	Verdict     p2p.Verdict   `json:"verdict"`
	AtWorst     bool          `json:"at_worst"`
	Obstacle    p2p.Obstacle  `json:"obstacle,omitempty"`
	Unlisted    bool          `json:"unlisted"`
	GBps        *float64      `json:"gb_per_s"`
	Slowest     *p2p.Address  `json:"slowest_link"`
	Redirecting []p2p.Address `json:"acs_redirecting"`
	UnknownACS  []p2p.Address `json:"acs_unknown"`
	Reasons     []string      `json:"reasons"`
}

// WriteJSON writes the whole machine. The pairs, which can run to tens of
// thousands, are streamed and take a line each.
func (v *View) WriteJSON(w io.Writer) error {
	head, err := json.MarshalIndent(v.machineJSON(), "", "  ")
	if err != nil {
		return err
	}
	out := bufio.NewWriterSize(w, 1<<16)
	out.Write(bytes.TrimSuffix(head, []byte("\n}")))
	out.WriteString(",\n  \"pairs\": [")
	separator := "\n    "
	for p := range v.pairs {
		line, err := json.Marshal(newPairJSON(&p))
		if err != nil {
			return err
		}
		out.WriteString(separator)
		out.Write(line)
		separator = ",\n    "
	}
	out.WriteString("\n  ]\n}\n")
	return out.Flush()
}

func (v *View) machineJSON() machineJSON {
	m := v.m
	out := machineJSON{
		Guest: m.Guest, Kernel: known(m.Kernel), GPUDriver: known(m.GPUDriver), DriverKind: known(m.GPUDriverKind),
		Nodes: []nodeJSON{}, Devices: []deviceJSON{}, Bridges: []deviceJSON{},
		SoftwareRDMA: array(m.SoftwareRDMA), Warnings: array(m.Warnings), RootWouldAdd: array(m.RootWouldAdd),
	}
	for _, node := range m.Nodes {
		out.Nodes = append(out.Nodes, nodeJSON{node.ID, known(cpuList(node.CPUs))})
	}
	abovePeer := map[p2p.Address]bool{}
	for _, d := range v.peers {
		out.Devices = append(out.Devices, v.deviceJSON(d))
		for d.Parent != nil && !abovePeer[*d.Parent] {
			d, _ = m.Device(*d.Parent)
			abovePeer[d.Address] = true
		}
	}
	for _, d := range m.Devices() {
		if abovePeer[d.Address] {
			out.Bridges = append(out.Bridges, v.deviceJSON(d))
		}
	}
	return out
}

func newPairJSON(p *p2p.Pair) *pairJSON {
	j := &pairJSON{
		A: p.A, B: p.B, Distance: p.Distance, Verdict: p.Verdict, AtWorst: p.AtWorst, Obstacle: p.Obstacle, Unlisted: p.Unlisted,
		GBps:        known(math.Round(p.GBps*100) / 100),
		Redirecting: array(p.Redirecting), UnknownACS: array(p.UnknownACS), Reasons: array(p.Reasons),
	}
	if j.GBps != nil {
		j.Slowest = &p.Slowest.Device
	}
	return j
}

func (v *View) deviceJSON(d p2p.Device) deviceJSON {
	j := deviceJSON{
		Address: d.Address, Kind: d.Kind, Port: d.Port, Label: v.labels[d.Address], Parent: d.Parent,
		Name: known(d.Name), Model: known(d.Model), Driver: known(d.Driver),
	}
	link := v.m.Uplink(d.Address)
	j.Link = linkJSON{known(link.Now.GTps), known(link.Now.Width)}
	j.MaxLink = linkJSON{known(link.Max.GTps), known(link.Max.Width)}
	j.PossiblyIdle = link.PossiblyIdle
	if d.Root != nil {
		j.RootBus = new(fmt.Sprintf("%04x:%02x", d.Root.Domain, d.Root.Bus))
	}
	if d.NUMA != p2p.NoNode {
		j.NUMA = &d.NUMA
	}
	if d.ACS.Known {
		j.ACSRedirects = new(d.ACS.Redirects())
	}
	if d.Kind != "" {
		j.IOMMU = cmp.Or(d.IOMMU, "unknown")
	}
	for _, link := range d.Fabric {
		to := "switch"
		if link.ToCPU {
			to = "cpu"
		} else if link.Peer != nil {
			to = link.Peer.String()
		}
		j.Fabric = append(j.Fabric, fabricJSON{link.Type, to, known(link.Count), known(link.GBps)})
	}
	if d.Kind == p2p.GPU {
		j.BestDrives, j.BestNICs = partners(v.m.Best(d.Address, p2p.NVMe)), partners(v.m.Best(d.Address, p2p.NIC))
	}
	return j
}

// known turns a zero into null.
func known[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}
	return &value
}

// array keeps an empty list from reading as null, which would mean unknown.
func array[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}
