package main

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/peerlane/peerlane"
	"github.com/peerlane/peerlane/gpu"
)

const pins = "pins in 10,000 requests"

//go:embed gpu/torch_read.py
var torchScript string

func (c *contest) gpuRows() []row {
	bulk := load{c.large, 1 << 20, 32, false}
	fio, libcufile := c.fio(bulk), sync.OnceValue(c.findLibcufile)
	var rows []row
	for _, file := range []struct {
		work string
		source
	}{{"staged, a warm file", c.warm}, {"staged, a file in tmpfs", c.tmpfs}} {
		rows = append(rows, row{
			name: "pinned", work: file.work, peerName: "a pinned copy", ours: c.readWarm(file.source, peerlane.Staged),
			peer:    c.pinnedCopy,
			targets: []target{{speed, "≥", 0.9, false}},
		}, row{
			name: "cufile", work: file.work, peerName: "libcufile", ours: c.readWarm(file.source, peerlane.Staged),
			peer:    func() (figures, error) { return c.gpuPeer(file.source, c.gpupeer("cufile", libcufile())) },
			targets: []target{{speed, "≥", 1.5, false}},
		})
	}
	rows = append(rows, []row{{
		name: "pins", work: "steady state, direct", ours: c.countPins,
		targets: []target{{pins, "≤", 0, true}},
	}, {
		name: "staged", work: "staged, 1 MiB, depth 32", peerName: "fio or a pinned copy",
		ours:    c.timed(c.bench(bulk, peerlane.Staged)),
		peer:    c.slowerOfLinkAnd(fio),
		targets: []target{{speed, "≥", 0.95, false}},
	}, {
		name: "torch", work: "staged, a file in tmpfs", peerName: "PyTorch",
		ours: c.readWarm(c.tmpfs, peerlane.Staged),
		peer: func() (figures, error) {
			return c.gpuPeer(c.tmpfs, []string{python(), "-c", torchScript})
		},
		targets: []target{{speed, "≥", 2, false}},
	}, {
		name: "direct", work: "direct, 1 MiB, depth 32", peerName: "fio",
		ours: c.timed(c.bench(bulk, peerlane.Direct)), peer: c.timed(fio),
		targets: []target{{speed, "≥", 0.98, false}},
	}}...)
	for kib := int64(4); kib <= 4096; kib *= 4 {
		// gdsio's threads each read a part of the file, so only random reads match ours.
		l := load{c.large, kib << 10, 32, true}
		rows = append(rows, row{
			name: "gdsio", work: fmt.Sprintf("direct, %d KiB random, depth %d", kib, l.depth), peerName: "gdsio",
			ours: c.timed(c.bench(l, peerlane.Direct)), peer: c.gdsio(l),
			targets: []target{{speed, ">", 1, false}},
		})
	}
	for i := range rows {
		rows[i].needsGPU = true
	}
	return rows
}

func (c *contest) gpupeer(args ...string) []string {
	return append([]string{filepath.Join(c.programs, "gpupeer")}, args...)
}

func (c *contest) pinnedCopy() (figures, error) { return c.gpuPeer(nil, c.gpupeer("copy")) }

// slowerOfLinkAnd is the limit of a cold read into the GPU.
func (c *contest) slowerOfLinkAnd(fio reader) side {
	return func() (figures, error) {
		link, err := c.pinnedCopy()
		if err != nil {
			return nil, err
		}
		drive, err := fio(c.duration)
		return figures{speed: min(link[speed], drive[speed])}, err
	}
}

func python() string { return cmp.Or(os.Getenv("PYTHON"), "python3") }

// findLibcufile looks in the toolkit and in Python's wheels, which the dynamic loader often does not.
func (c *contest) findLibcufile() string {
	const name = "libcufile.so.0"
	if path := os.Getenv("LIBCUFILE"); path != "" {
		return path
	}
	found, _ := filepath.Glob("/usr/local/cuda/lib64/" + name)
	p, _ := c.execute(nil, python(), "-c", `import sys; print(*sys.path, sep="\n")`)
	for dir := range strings.Lines(p.output) {
		inWheels, _ := filepath.Glob(strings.TrimSpace(dir) + "/nvidia/*/lib/" + name)
		found = append(found, inWheels...)
	}
	return append(found, name)[0]
}

// gpuPeer runs one of the programs in gpu/. Their last arguments are a GPU, a
// number of seconds and any file.
func (c *contest) gpuPeer(file source, command []string) (figures, error) {
	command = append(command, fmt.Sprint(c.gpu), fmt.Sprint(c.duration.Seconds()))
	if file != nil {
		path, err := file()
		if err != nil {
			return nil, err
		}
		command = append(command, path)
	}
	p, err := c.executePeer(nil, command[0], command[1:]...)
	if err != nil {
		return nil, err
	}
	rate, err := number(`([0-9]+) bytes per second`, p.output)
	return figures{speed: rate / 1e9}, err
}

// gdsio runs NVIDIA's benchmark with a thread for each request in flight. With
// compatibility mode forbidden, it uses GPUDirect Storage or fails.
func (c *contest) gdsio(l load) side {
	return func() (figures, error) {
		program := cmp.Or(os.Getenv("GDSIO"), "gdsio")
		if _, err := exec.LookPath(program); err != nil && program == "gdsio" {
			program = "/usr/local/cuda/gds/tools/gdsio"
		}
		if _, err := exec.LookPath(program); err != nil {
			return nil, notRun{fmt.Errorf("there is no %s", program)}
		}
		path, err := l.file()
		if err != nil {
			return nil, err
		}
		const gpuDirect, randomRead = "0", "2"
		p, err := c.executePeer([]string{"CUFILE_ALLOW_COMPAT_MODE=false", "CUFILE_FORCE_COMPAT_MODE=false"}, program,
			"-f", path, "-s", fmt.Sprintf("%dM", c.size>>20), "-d", fmt.Sprint(c.gpu), "-x", gpuDirect, "-I", randomRead,
			"-i", fmt.Sprintf("%dK", l.block>>10), "-w", fmt.Sprint(l.depth), "-T", fmt.Sprint(math.Ceil(c.duration.Seconds())))
		if err != nil {
			return nil, err
		}
		return parseGDSIO(p.output)
	}
}

func parseGDSIO(output string) (figures, error) {
	gib, err := number(`IoType: RANDREAD XferType: GPUD [^\n]*Throughput: ([0-9.]+) GiB/sec`, output)
	if err != nil || gib == 0 {
		return nil, notRun{fmt.Errorf("gdsio printed %.300q", output)}
	}
	return figures{speed: gib * (1 << 30) / 1e9}, nil
}

// countPins relies on the module numbering pins in order: it makes one before
// the requests and one after, and counts those between.
func (c *contest) countPins() (figures, error) {
	const slots, block = 1024, 4096
	module, err := gpu.OpenModule()
	if err != nil {
		return nil, notRun{err}
	}
	defer module.Close()
	m, file, err := c.open(c.large, peerlane.PolicyP2P)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	pinAnother := func() (buffer *peerlane.Buffer, id uint64, err error) {
		if buffer, err = m.Alloc(c.ctx, c.gpu, slots*block); err != nil {
			return nil, 0, err
		} else if buffer.WindowBytes() == 0 {
			return nil, 0, notRun{errors.New("a buffer got no window")}
		}
		records, err := module.Pins()
		for _, record := range records {
			id = max(id, record.ID)
		}
		return buffer, id, err
	}

	buffer, first, err := pinAnother()
	if err != nil {
		return nil, err
	}
	for i := range int64(10_000) {
		_, err := m.Read(c.ctx, peerlane.Request{File: file, FileOffset: i * block % c.size, Buffer: buffer, BufferOffset: i % slots * block, Length: block})
		if errors.Is(err, peerlane.ErrNoPeerToPeer) {
			return nil, notRun{err}
		} else if err != nil {
			return nil, err
		}
	}
	_, last, err := pinAnother()
	return figures{pins: float64(last - first - 1)}, err
}
