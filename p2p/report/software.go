package report

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/peerlane/peerlane/p2p"
)

var (
	// "Linux version RELEASE (builder) (compiler) #BUILD"
	procVersion = regexp.MustCompile(`^Linux version (\S+)(?:.* (#\d.*))?`)
	// "Linux HOST RELEASE #BUILD ARCH GNU/Linux", with ARCH up to three times.
	unameLine     = regexp.MustCompile(`^Linux +\S+ +(\d\S+)(?: +(#.*?))?(?: +(x86_64|aarch64|ppc64le|ppc64|s390x|riscv64|i686)\b.*)?$`)
	greeting      = regexp.MustCompile(`^(Ubuntu|Debian|Red Hat|Rocky|AlmaLinux|CentOS|Fedora)[A-Za-z/ ]*(\d+(?:\.\d+)?)?`)
	driverVersion = regexp.MustCompile(`NVIDIA UNIX (.*?) +(\d{3,}\.\d+(?:\.\d+)?)\s`)
)

// field returns what follows a key and its separator at the start of a line.
func field(content, key string) (value string, found bool) {
	for line := range strings.Lines(content) {
		if value, ok := strings.CutPrefix(strings.TrimSpace(line), key); ok {
			return strings.Trim(value, " \t\"'"), true
		}
	}
	return "", false
}

func (d *draft) readKernel(tree files) {
	d.Kernel, d.KernelBuild = clip(text(tree, "proc/sys/kernel/osrelease")), clip(text(tree, "proc/sys/kernel/version"))
	d.Arch = clip(text(tree, "proc/sys/kernel/arch"))
	if m := procVersion.FindStringSubmatch(text(tree, "proc/version")); m != nil {
		d.Kernel, d.KernelBuild = cmp.Or(d.Kernel, clip(m[1])), cmp.Or(d.KernelBuild, clip(m[2]))
	}
	if m := unameLine.FindStringSubmatch(text(tree, unameFile)); m != nil {
		d.Kernel, d.KernelBuild, d.Arch = cmp.Or(d.Kernel, clip(m[1])), cmp.Or(d.KernelBuild, clip(m[2])), cmp.Or(d.Arch, m[3])
	}
	d.setCommandLine(text(tree, "proc/cmdline"))
	total, _ := field(text(tree, "proc/meminfo"), "MemTotal:")
	if number, whole := strings.CutSuffix(total, " kB"); whole {
		if kib, err := strconv.ParseUint(number, 10, 48); err == nil {
			d.Memory = kib << 10
		}
	}
}

func (d *draft) setCommandLine(line string) {
	words := strings.Fields(strings.ReplaceAll(line, `"`, ""))
	if i := slices.Index(words, "--"); i >= 0 {
		words = words[:i] // the rest belongs to init
	}
	if len(words) > 0 {
		d.CommandLine = words
	}
}

// readDistribution goes by os-release, or else by the greetings that
// nvidia-bug-report.sh copies.
func (d *draft) readDistribution(tree files) {
	release := cmp.Or(text(tree, "etc/os-release"), text(tree, "usr/lib/os-release"))
	value := func(key string) string {
		v, _ := field(release, key+"=")
		return clip(v)
	}
	d.Distribution = p2p.Distribution{ID: value("ID"), Like: value("ID_LIKE"), Version: value("VERSION_ID")}
	if d.Distribution.ID != "" {
		return
	}
	if m := greeting.FindStringSubmatch(cmp.Or(text(tree, "etc/redhat-release"), text(tree, "etc/issue"))); m != nil {
		d.Distribution = p2p.Distribution{ID: strings.ToLower(m[1]), Like: "rhel", Version: m[2]}
		switch d.Distribution.ID {
		case "red hat":
			d.Distribution.ID, d.Distribution.Like = "rhel", "fedora"
		case "ubuntu":
			d.Distribution.Like = "debian"
		case "debian", "fedora":
			d.Distribution.Like = ""
		}
	}
}

func (d *draft) readDriver(tree files) {
	d.GPUDriver = cmp.Or(d.GPUDriver, clip(text(tree, "sys/module/nvidia/version")))
	d.driverBanner(text(tree, "proc/driver/nvidia/version"))
	if keys, ok := field(text(tree, "proc/driver/nvidia/params"), "RegistryDwords:"); ok {
		d.RegistryKeys = append([]string{}, strings.FieldsFunc(strings.ReplaceAll(keys, " ", ""), func(r rune) bool { return r == ';' })...)
	}
}

// driverBanner reads the line by which NVIDIA's driver names itself, in /proc and
// in the kernel's log.
func (d *draft) driverBanner(line string) {
	m := driverVersion.FindStringSubmatch(line + "\n")
	if m == nil || !strings.Contains(m[1], "Kernel Module") {
		return
	}
	kind := p2p.ClosedDriver
	if strings.Contains(m[1], "Open Kernel Module") {
		kind = p2p.OpenDriver
	}
	if d.GPUDriver = cmp.Or(d.GPUDriver, m[2]); d.GPUDriver == m[2] {
		d.GPUDriverKind = cmp.Or(d.GPUDriverKind, kind)
	}
}
