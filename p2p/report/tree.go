package report

import (
	"io"
	"iter"
	"slices"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// Where a sosreport keeps the output of commands.
const (
	lspciDir      = "sos_commands/pci"
	unameFile     = "sos_commands/kernel/uname_-a"
	kernelLogFile = "sos_commands/kernel/dmesg"
	gpuQueryFile  = "sos_commands/nvidia/nvidia-smi_-q"
)

const configDir = "proc/bus/pci"

// maxLog is how much of a log is read. What matters comes at its start.
const maxLog = 8 << 20

func isLspciFile(name string) bool { return strings.HasPrefix(name, lspciDir+"/lspci") }

// fileLines yields the lines at the start of a file, if there is one.
func fileLines(tree files, name string, limit int64) iter.Seq[string] {
	return func(yield func(string) bool) {
		if f, err := tree.open(name); err == nil {
			defer f.Close()
			lines(io.NewSectionReader(f, 0, limit))(yield)
		}
	}
}

// readTree reads a directory or an archive, by its manifest if it has one.
func readTree(tree files) (*draft, error) {
	f, err := tree.open(manifestName)
	if err != nil {
		return readCopy(tree)
	}
	defer f.Close()
	content, err := io.ReadAll(io.NewSectionReader(f, 0, MaxSize+1))
	if err != nil {
		return nil, err
	} else if len(content) > MaxSize {
		return nil, ErrTooLarge
	}
	return parseManifest(content)
}

// readCopy reads files that were copied from a machine. Support tools copy only
// scraps of sys/, and add the output of commands.
func readCopy(tree files) (*draft, error) {
	listed, err := readLspciFiles(tree)
	if err != nil {
		return nil, err
	}
	if len(listed.functions) == 0 {
		listed.readConfigCopies(tree)
	}
	identified := map[p2p.Address]p2p.Device{}
	for address, f := range listed.functions {
		identified[address] = p2p.Device{NUMA: p2p.NoNode, Class: f.Class, Vendor: f.Vendor, ID: f.ID}
	}
	d, err := readSysfs(tree, Options{}, identified)
	if err != nil {
		d = newDraft()
		d.readHost(tree)
	}
	if err := d.merge(listed); err != nil {
		return nil, err
	}
	d.nameGPUs(tree)
	if len(d.functions) == 0 {
		return nil, errNoFunctions
	}
	if text(tree, unameFile) != "" && len(listed.functions) == 0 {
		if !slices.ContainsFunc(d.sorted(), func(f *function) bool { return f.kind() != "" }) {
			return nil, errNoFunctions
		}
		d.warn("The report holds no output of lspci, so it lacks most devices and the tree; it needs pciutils on the machine.")
	}
	d.readKernelLog(tree)
	return d, nil
}

// readLspciFiles reads all the runs of lspci as one report.
func readLspciFiles(tree files) (*draft, error) {
	var all strings.Builder
	for _, name := range slices.Sorted(slices.Values(tree.list(lspciDir))) {
		if name = lspciDir + "/" + name; !isLspciFile(name) {
			continue
		}
		for line := range fileLines(tree, name, MaxSize+1) {
			if all.WriteString(line); all.Len() > MaxSize {
				return nil, ErrTooLarge
			}
		}
		all.WriteString("\n\n")
	}
	d, err := parseLspci(all.String())
	if err == errNotAReport {
		return newDraft(), nil
	}
	return d, err
}

// readConfigCopies reads configuration space from /proc, which sos copies even from
// a machine that has no lspci.
func (d *draft) readConfigCopies(tree files) {
	for _, bus := range tree.list(configDir) {
		for _, slot := range tree.list(configDir + "/" + bus) {
			address, err := p2p.ParseAddress(bus + ":" + slot)
			if err != nil {
				continue
			}
			if space, err := tree.open(configDir + "/" + bus + "/" + slot); err == nil {
				config{space}.decode(d.at(address))
				space.Close()
			}
		}
	}
}

// nameGPUs gives GPUs the names that their driver has for them, which tell
// products apart where pci.ids does not.
func (d *draft) nameGPUs(tree files) {
	name := func(location, model string) {
		address, err := p2p.ParseAddress(location)
		if err != nil {
			return
		}
		f := d.at(address)
		f.Kind = p2p.GPU
		f.fill(p2p.Device{NUMA: p2p.NoNode, Vendor: vendorNVIDIA})
		// The driver has no name for a GPU that it has not started.
		if model != "" && !strings.HasPrefix(model, "Unknown") && !strings.HasSuffix(model, "Graphics Device") && model != "N/A" {
			f.Model = clip(model)
		}
	}
	const gpus = "proc/driver/nvidia/gpus"
	for _, location := range tree.list(gpus) {
		model, _ := field(text(tree, gpus+"/"+location+"/information"), "Model:")
		name(location, model)
	}
	location := ""
	for line := range fileLines(tree, gpuQueryFile, maxLog) {
		if words := strings.Fields(line); len(words) == 2 && words[0] == "GPU" {
			location = words[1]
		} else if value, ok := field(line, "Product Name"); ok {
			name(location, strings.TrimLeft(value, ": "))
			location = ""
		}
	}
}
