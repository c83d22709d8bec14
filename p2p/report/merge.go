package report

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// merge adds what another report of the machine knows.
func (d *draft) merge(other *draft) error {
	if a, b := d.CPU.Vendor, other.CPU.Vendor; a != "" && b != "" && a != b {
		return fmt.Errorf("this report is of another machine: its CPU is %q, not %q", b, a)
	}
	if len(d.functions) > 0 && len(other.functions) > 0 && d.sorted()[0].Address.Named() != other.sorted()[0].Address.Named() {
		return errors.New("a report that was saved from nvidia-smi's matrix has no addresses to merge by; give the matrix itself")
	}
	if d.matrix == nil {
		d.matrix = other.matrix
	} else if other.matrix != nil {
		d.matrix.several = true
	}
	other.placeByBus()
	// Two lspci fragments may well be disjoint, but XML describes a whole machine.
	if len(d.functions) > 0 && len(other.functions) > 0 && (d.Partial || other.Partial) && !slices.ContainsFunc(other.sorted(), func(o *function) bool { return d.functions[o.Address] != nil }) {
		d.warn("The reports have no device in common; they may be of different machines.")
	}
	for _, o := range other.sorted() {
		f := d.at(o.Address)
		if differ(f.Vendor, o.Vendor) || differ(f.ID, o.ID) {
			return fmt.Errorf("this report is of another machine: its %s is %04x:%04x, not %04x:%04x", o.Address, o.Vendor, o.ID, f.Vendor, f.ID)
		}
		if f.placed == exactly && o.placed == exactly && (f.Parent == nil) != (o.Parent == nil) {
			d.warn("The reports disagree on what lies above %s.", o.Address)
		}
		if f.ACS.Known && o.ACS.Known && f.ACS.Redirects() != o.ACS.Redirects() {
			d.warn("The reports disagree on the ACS of %s; the first was used.", o.Address)
		}
		f.fill(o.Device)
		if o.placed > f.placed {
			f.Parent, f.Root, f.placed = o.Parent, o.Root, o.placed
		}
		f.secondary, f.subordinate = cmp.Or(f.secondary, o.secondary), cmp.Or(f.subordinate, o.subordinate)
		f.integrated, f.classless = f.integrated || o.integrated, f.classless || o.classless
		f.guessed = cmp.Or(f.guessed, o.guessed)
	}
	if len(d.functions) > maxFunctions {
		return errTooMany
	}

	d.CPU, d.Arch, d.Memory = cmp.Or(d.CPU, other.CPU), cmp.Or(d.Arch, other.Arch), cmp.Or(d.Memory, other.Memory)
	if d.Kernel = cmp.Or(d.Kernel, other.Kernel); d.Kernel == other.Kernel {
		d.KernelBuild = cmp.Or(d.KernelBuild, other.KernelBuild)
	}
	d.Distribution = cmp.Or(d.Distribution, other.Distribution)
	d.GPUDriver, d.GPUDriverKind = cmp.Or(d.GPUDriver, other.GPUDriver), cmp.Or(d.GPUDriverKind, other.GPUDriverKind)
	if d.CommandLine == nil {
		d.CommandLine = other.CommandLine
	}
	if d.RegistryKeys == nil {
		d.RegistryKeys = other.RegistryKeys
	}
	d.Guest, d.Partial = d.Guest || other.Guest, d.Partial || other.Partial
	for _, node := range other.Nodes {
		d.addNode(node.ID, node.CPUs)
	}
	d.SoftwareRDMA = append(d.SoftwareRDMA, other.SoftwareRDMA...)
	slices.Sort(d.SoftwareRDMA)
	d.SoftwareRDMA = slices.Compact(d.SoftwareRDMA)
	for _, warning := range other.Warnings {
		d.warn("%s", warning)
	}
	if d.RootWouldAdd == nil {
		d.RootWouldAdd = other.RootWouldAdd
	}
	return nil
}

func differ(a, b uint16) bool { return a != 0 && b != 0 && a != b }
