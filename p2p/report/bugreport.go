package report

import (
	"bytes"
	"errors"
	"io"
	"path"
	"regexp"
	"strings"
)

// nvidia-bug-report.sh writes files and the output of commands one after another,
// each under a heading and between rules of underscores.
const sectionRule = "____________________________________________"

var commandHeading = regexp.MustCompile(`^(?:/\S*bin/)?(lspci|dmesg|nvidia-smi (?:--query|-q)$)(?::?$| -)`)

// commandFiles says where a sosreport would keep each command's output.
var commandFiles = map[string]string{
	"lspci": lspciDir + "/lspci", "dmesg": kernelLogFile, "nvidia-smi --query": gpuQueryFile, "nvidia-smi -q": gpuQueryFile,
}

func isBugReport(head []byte) bool {
	return bytes.Contains(head, []byte("Start of NVIDIA bug report")) || bytes.Contains(head, []byte(sectionRule)) && bytes.Contains(head, []byte("*** /"))
}

// readBugReport sorts the sections of nvidia-bug-report.log into the tree that a
// sosreport has. The logs of earlier boots are among those that it passes over.
func readBugReport(r io.Reader) (*draft, error) {
	a := newArchive()
	name, limit := "", 0
	started, ended := false, false
	start := func(file string) { name, limit = a.admit(file) }
	for line := range lines(r) {
		whole := strings.HasSuffix(line, "\n")
		switch line = unquoted(line); {
		case strings.HasPrefix(line, "End of NVIDIA bug report"):
			ended = true
			start("")
		case strings.HasPrefix(line, "Start of NVIDIA bug report"):
			if started {
				return nil, errors.New("the file holds several NVIDIA bug reports; give one")
			}
			started = true
		case !whole, strings.HasPrefix(line, "*** ls:"):
		case strings.HasSuffix(line, sectionRule):
			// The rule follows straight on a file that does not end its last line.
			a.extend(name, limit, strings.TrimRight(line, "_")+"\n")
			start("")
		case strings.HasPrefix(line, "*** /"):
			if start(""); !strings.Contains(line[4:], " ") { // or it "does not exist"
				start(path.Clean(line[4:])[1:])
			}
		case name != "":
			a.extend(name, limit, line+"\n")
		case strings.HasPrefix(line, "uname: ") && a.contents[unameFile] == nil:
			start(unameFile)
			a.extend(name, limit, strings.TrimPrefix(line, "uname: "))
			start("")
		case strings.HasPrefix(line, "/") || strings.HasPrefix(line, "lspci") || strings.HasPrefix(line, "dmesg") || strings.HasPrefix(line, "nvidia-smi"):
			if m := commandHeading.FindStringSubmatch(line); m != nil {
				start(commandFiles[m[1]])
			}
		}
		if a.kept > MaxSize {
			return nil, ErrTooLarge
		}
	}
	d, err := readTree(a)
	switch {
	case err == errNoFunctions && !ended:
		return nil, errors.New("the NVIDIA bug report is cut off before its first PCI device; give the whole file, or what this writes: " + wholeLspci)
	case err == errNoFunctions:
		return nil, errors.New("the NVIDIA bug report lists no PCI device; install pciutils, and make it again")
	case err == nil && !ended:
		d.damaged("NVIDIA bug report")
	}
	return d, err
}
