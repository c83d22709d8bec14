package report

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

// No path in sysfs comes near these.
const maxPath, maxDepth = 1024, 48

// An archive holds in memory the few files of a report that are read. Nothing of
// it reaches the disk.
type archive struct {
	contents map[string][]byte
	links    map[string]string
	children map[string][]string
	listed   map[string]bool
	// kept is roughly the memory that those take.
	kept int
}

func newArchive() *archive {
	return &archive{contents: map[string][]byte{}, links: map[string]string{}, children: map[string][]string{}, listed: map[string]bool{}}
}

// endWatcher counts the zeros that a stream has ended with so far.
type endWatcher struct {
	io.Reader
	zeros int
}

func (w *endWatcher) Read(p []byte) (int, error) {
	n, err := w.Reader.Read(p)
	if rest := len(bytes.TrimRight(p[:n], "\x00")); rest > 0 {
		w.zeros = -rest
	}
	w.zeros += n
	return n, err
}

func readArchive(r io.Reader) (*draft, error) {
	a, end := newArchive(), &endWatcher{Reader: r}
	reader := tar.NewReader(end)
	header, broken := reader.Next()
	for ; broken == nil; header, broken = reader.Next() {
		name, limit := a.admit(memberName(header.Name))
		switch {
		case name == "", len(header.Linkname) > maxPath:
		case header.Typeflag == tar.TypeSymlink:
			a.links[name] = header.Linkname
			a.kept += len(header.Linkname)
		case header.Typeflag == tar.TypeLink:
			a.contents[name] = a.contents[memberName(header.Linkname)]
		case header.Typeflag == tar.TypeReg, header.Typeflag == tar.TypeGNUSparse:
			size := int(min(header.Size, int64(limit)))
			if a.kept+size > MaxSize {
				return nil, ErrTooLarge
			}
			content := make([]byte, size)
			// Half a number is worse than none; Next repeats the error.
			if _, err := io.ReadFull(reader, content); err == nil {
				// tar pads attributes with zeros. In configuration space they are data.
				if limit == maxAttribute && path.Base(name) != "config" && !strings.HasPrefix(name, configDir) {
					content = bytes.Clone(bytes.TrimRight(content, "\x00"))
				}
				a.contents[name] = content
				a.kept += len(content)
			}
		}
		if a.kept > MaxSize {
			return nil, ErrTooLarge
		}
	}
	// An archive ends with blocks of zeros; the reader does not insist on them.
	whole := broken == io.EOF && end.zeros >= 512
	if whole {
		io.Copy(io.Discard, r) // a checksum may follow
	}
	d, err := readTree(a)
	switch {
	case err == errNoFunctions && !whole:
		return nil, errors.New("the archive ends before its first PCI function")
	case err == nil && !whole:
		d.damaged("archive")
	}
	return d, err
}

// memberName drops the folders that an archive wraps round its tree. It returns
// "" for a member that lies in none.
func memberName(name string) string {
	if len(name) > maxPath || strings.Count(name, "/") > maxDepth {
		return ""
	}
	parts := strings.Split(path.Clean("/" + name)[1:], "/")
	if parts[len(parts)-1] == manifestName {
		return manifestName
	}
	for i, part := range parts[:len(parts)-1] {
		// A sosreport can hold containers' files further down, which are not the machine's.
		atTop := i < 2 || strings.HasPrefix(parts[i-1], "sosreport")
		if part == "sys" || part == "proc" || part == "sos_commands" || atTop && (part == "etc" || part == "usr") && !slices.Contains(parts[i:], "sys") {
			return strings.Join(parts[i:], "/")
		}
	}
	return ""
}

// hostFiles matches the small files that are read, other than those of a function in sys/.
var hostFiles = regexp.MustCompile(`^(proc/(bus/pci/[^/]+/[^/]+|cpuinfo|meminfo|cmdline|version|sys/kernel/(osrelease|version|arch)|driver/nvidia/(version|params|gpus/[^/]+/information))` +
	`|sys/(module/nvidia/version|devices/system/node/node\d+/cpulist|class/infiniband/[^/]+|kernel/iommu_groups(/\d+(/type)?)?)` +
	`|etc/(os-release|issue|redhat-release)|usr/lib/os-release)$`)

// wanted says how many bytes of a file are read. Where only a folder above the
// file matters, it returns that folder's name and zero.
func wanted(name string) (_ string, limit int) {
	switch {
	case name == manifestName, isLspciFile(name):
		return name, MaxSize + 1
	case name == kernelLogFile, name == gpuQueryFile:
		return name, maxLog
	case name == unameFile, hostFiles.MatchString(name):
		return name, maxAttribute
	case strings.HasPrefix(name, "sys/kernel/iommu_groups/"):
		return strings.Join(strings.SplitN(name, "/", 5)[:4], "/"), 0
	case !strings.HasPrefix(name, "sys/devices/") && !strings.HasPrefix(name, pciDevices+"/"):
		return "", 0
	}
	parts := strings.Split(name, "/")
	for i, part := range slices.Backward(parts) {
		if strings.Count(part, ":") == 0 {
			continue
		} else if _, err := p2p.ParseAddress(part); err != nil {
			continue
		}
		switch below := parts[i+1:]; {
		case len(below) <= 1, len(below) == 3 && below[0] == "nvme" && below[2] == "model":
			return name, maxAttribute
		case below[0] == "nvme", below[0] == "net", below[0] == "infiniband":
			return strings.Join(parts[:i+3], "/"), 0
		}
		return strings.Join(parts[:i+1], "/"), 0
	}
	return "", 0
}

// admit lists a file and the folders above it, as far as they are wanted. It
// returns the name and how much to keep, or "" if the content is of no use.
func (a *archive) admit(name string) (_ string, limit int) {
	const perEntry = 192
	if len(name) > maxPath || strings.Count(name, "/") > maxDepth {
		return "", 0
	}
	name, limit = wanted(name)
	for entry := path.Clean(name); entry != "." && !a.listed[entry]; entry = path.Dir(entry) {
		a.listed[entry] = true
		a.children[path.Dir(entry)] = append(a.children[path.Dir(entry)], path.Base(entry))
		a.kept += len(entry) + perEntry
	}
	if limit == 0 {
		return "", 0
	}
	return name, limit
}

// extend adds to a file that was admitted, if it is still under its limit.
func (a *archive) extend(name string, limit int, text string) {
	if len(a.contents[name]) < limit {
		a.contents[name] = append(a.contents[name], text...)
		a.kept += len(text)
	}
}

type member struct{ *bytes.Reader }

func (member) Close() error { return nil }

func (a *archive) open(name string) (file, error) {
	content, ok := a.contents[name]
	if !ok {
		return nil, fs.ErrNotExist
	}
	return member{bytes.NewReader(content)}, nil
}

func (a *archive) link(name string) string  { return a.links[name] }
func (a *archive) list(dir string) []string { return a.children[dir] }
